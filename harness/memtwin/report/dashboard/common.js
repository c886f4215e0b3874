// The page's data, the filters' state, and what every panel is built from.

const data = JSON.parse(document.getElementById("data").textContent);
const filter = { evidence: "", gpu: "", model: "" };
const COLOURS = { accent: "#2457c5", bad: "#c22a34", changed: "#b27a00", grid: "#e9edf3", dim: "#5d6878" };
const EVIDENCE_COLOURS = { trace: "#55627a", cuda: "#3d7d12", recorded: "#b45309", cpu: "#a23b7c" };
const MIB = 2 ** 20, GIB = 2 ** 30;

const byId = (id) => document.getElementById(id);
const unique = (values) => [...new Set(values)];
const plural = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const when = (seconds) => new Date(seconds * 1000).toISOString().slice(0, 16).replace("T", " ");
const setupName = (setup) => [setup.system, setup.evidence, setup.gpu].join(", ");
const quantityName = (quantity) => data.quantities[quantity] ?? quantity;
const errorOf = (estimated, measured) => (estimated === measured ? 0 : estimated / measured - 1);
const setupShown = (setup) => ["evidence", "gpu"].every((name) => !filter[name] || setup[name] === filter[name]);
const shownCases = () => data.cases.filter((each) => setupShown(each.setup) && [each.model, ""].includes(filter.model));
const largest = (items, size) => items.reduce((a, b) => (size(b) > size(a) ? b : a));

/** An element. Strings among the children become text, never markup. */
function h(name, attributes = {}, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) element[key] = value;
    else element.setAttribute(key, value);
  }
  return fill(element, children);
}

function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

/** A heading that ends in > stands over figures. */
function table(name, headings, rows) {
  const heading = (text) => h(text.endsWith(">") ? "th.num" : "th", {}, text.replace(/>$/, ""));
  return h(name, {}, h("thead", {}, h("tr", {}, headings.map(heading))), h("tbody", {}, rows));
}

/** A row that the mouse or the keyboard can choose. */
function pickRow(selected, choose, ...cells) {
  const onkeydown = (event) => event.key === "Enter" && choose();
  return h("tr.pick", { tabindex: 0, "aria-selected": selected, onclick: choose, onkeydown }, cells);
}

function buttons(options, current, choose) {
  return options.map(([value, label]) =>
    h("button", { "aria-pressed": value === current, onclick: () => choose(value) }, label));
}

function badge(kind) {
  return h(`span.evidence.${kind in EVIDENCE_COLOURS ? kind : ""}`, { title: data.evidence[kind] ?? "" }, kind);
}

const sideTag = (side) => side && h(`span.tag.side-${side.slice(0, 4)}`, {}, side);
const findingTag = (finding) => h(`span.tag.${finding.fails ? "bad" : "plain"}`, {}, finding.label);
const legend = (entries) =>
  h("div.legend", {}, entries.map(([style, label]) => h("span", {}, h("i", { style }), label)));

function size(bytes) {
  if (bytes == null) return "–";
  const [unit, name] = [[GIB, "GiB"], [MIB, "MiB"], [1024, "KiB"]].find(([each]) => Math.abs(bytes) >= each) ?? [1, "B"];
  return `${(bytes / unit).toFixed(unit === GIB ? 2 : unit === 1 ? 0 : 1)} ${name}`;
}

/** As in the terminal: a bare 0 is agreement to the byte. */
function percent(error) {
  if (!Number.isFinite(error)) return error > 0 ? "twin only" : "–";
  return error ? `${error > 0 ? "+" : "−"}${Math.abs(100 * error).toFixed(Math.abs(error) < 0.1 ? 3 : 1)}%` : "0";
}

/** Plotly reads its own subset of HTML in every label. */
const plain = (text) => String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

function plot(id, traces, { xaxis, yaxis, ...layout }) {
  const axis = { gridcolor: COLOURS.grid, zeroline: false, automargin: true };
  const base = {
    margin: { l: 8, r: 16, t: 28, b: 8 },
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: COLOURS.dim },
    hoverlabel: { bgcolor: "#fff", bordercolor: "#cdd4df", font: { color: "#18212f" }, align: "left" },
    hovermode: "closest",
    legend: { orientation: "h", x: 1, xanchor: "right", y: 1, yanchor: "bottom" },
    xaxis: { ...axis, ...xaxis },
    yaxis: { ...axis, ...yaxis },
  };
  Plotly.newPlot(id, traces, { ...base, ...layout }, { displayModeBar: false, responsive: true });
}

function emptyPlot(id, message) {
  const note = { text: message, showarrow: false, xref: "paper", yref: "paper", x: 0.5, y: 0.5 };
  plot(id, [], { xaxis: { visible: false }, yaxis: { visible: false }, annotations: [note] });
}
