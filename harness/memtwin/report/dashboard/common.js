// The page's data, its addresses, and what every view is built from.

const data = JSON.parse(document.getElementById("data").textContent);
const phone = matchMedia("(max-width: 720px)");
const MIB = 2 ** 20, GIB = 2 ** 30;
const RANK_QUANTITIES = ["peak_bytes", "first_step_peak_bytes", "resident_bytes"];
const MODULE_QUANTITIES = ["activation_bytes", "forward_peak_bytes"];

const sources = new Map(data.sources.map((source) => [source.id, source]));
const casesById = new Map(data.cases.map((each) => [each.id, each]));
const findingsByCase = Map.groupBy(data.findings, (finding) => finding.case);

/** What can come of a case, gravest first: its tone and its words. */
const STATUSES = {
  fail: ["bad", "past tolerance"], error: ["bad", "not compared"], "unexpected pass": ["bad", "unexpected pass"],
  grew: ["bad", "memory grew"], missing: ["warn", "missing"], "expected failure": ["warn", "expected failure"],
  skipped: ["", "skipped"], "not run": ["", "not run"], refused: ["", "refused"], pass: ["good", "within tolerance"],
};
/** What can come of a check. Of several checks, the one of the highest gravity and then error is the worst. */
const OUTCOMES = {
  equal: { gravity: 0, words: `equal within ${data.limits.slack / 1024} KiB` },
  within: { gravity: 1, words: "within tolerance" },
  unjudged: { gravity: 1, words: "not judged" },
  expected: { gravity: 2, words: "expected failure" },
  fails: { gravity: 3, words: "past tolerance" },
};
const SIDES = {
  "real model": "The real model changed, and the estimate did not.",
  twin: "The estimate changed, and the real model did not.",
  both: "The real model and the estimate both changed.",
  job: "The case's job was edited.",
};

for (const each of data.cases) {
  each.checks = each.checks.map(([rank, type, quantity, estimated, measured, error, tolerance, outcome, module, problem, before]) =>
    ({ case: each, rank, type, quantity, estimated, measured, error, tolerance, outcome, module, problem, before }));
  STATUSES[each.status] ??= ["", each.status];
  each.findings = findingsByCase.get(each.id) ?? [];
  if (each.status === "pass" && each.findings.some((finding) => finding.kind === "growth")) each.status = "grew";
}

const worstFirst = (a, b) =>
  OUTCOMES[b.outcome].gravity - OUTCOMES[a.outcome].gravity || Math.abs(b.error) - Math.abs(a.error);
const worstOf = (checks) => checks.reduce((a, b) => (worstFirst(a, b) > 0 ? b : a));

// The address holds all of the page's state, and every view is drawn from it alone.

let route = {};
const SHARED_FILTERS = ["search", "evidence", "gpu", "model"];
const address = (state) => `#${new URLSearchParams(Object.entries(state).filter(([, value]) => value || value === 0))}`;
/** This view, with some changes. */
const here = (changes) => address({ ...route, ...changes });
/** Another view, under the same filters. */
const to = (view, state = {}) =>
  address({ view, ...Object.fromEntries(SHARED_FILTERS.map((name) => [name, route[name]])), ...state });
const toCheck = ({ case: each, rank, type, quantity, module }) =>
  to("case", { id: each.id, rank, ...(type && { quantity, type, module }) });

/** Whether a case, a finding or a calibration has the chosen GPU and model, and every word searched for. */
function matches(each, state = route) {
  const words = (state.search ?? "").toLowerCase().split(/\s+/).filter(Boolean);
  if (words.length) {
    each.text ??= [each.name, each.model, each.gpu, each.parallel, each.type, each.label, flagsOf(each.job)].join(" ").toLowerCase();
  }
  return ["gpu", "model", "status"].every((name) => !state[name] || each[name] === state[name])
    && (!state.evidence || each.source === state.evidence) && words.every((word) => each.text.includes(word));
}
const shownCases = (state = route) => data.cases.filter((each) => matches(each, state));

function flagsOf(job, indent = "") {
  const nested = (value) => value && typeof value === "object" && !Array.isArray(value);
  return Object.entries(job ?? {}).map(([key, value]) =>
    `${indent}${key}:${nested(value) ? `\n${flagsOf(value, `${indent}  `)}` : ` ${[value].flat().join(" ")}`}`).join("\n");
}

// Words and figures

const byId = (id) => document.getElementById(id);
const unique = (values) => [...new Set(values)];
const natural = new Intl.Collator("en", { numeric: true }).compare;
const count = (value) => value?.toLocaleString("en") ?? "–";
const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const listed = (words) => new Intl.ListFormat("en-GB").format(words);
const capital = (words) => words[0].toUpperCase() + words.slice(1);
const when = (seconds) => new Date(seconds * 1000).toISOString().slice(0, 16).replace("T", " ");
const quantityName = (quantity) => data.quantities[quantity] ?? quantity.replaceAll("_", " ");
const typeName = (type, quantity) => data.typeNames[`${type} ${quantity}`] ?? type ?? "";
const figureName = (type, quantity) => `${typeName(type, quantity)} ${quantityName(quantity)}`.trim();
const sourceTitle = (id) => sources.get(id)?.title ?? id;
const versionsText = (versions) => Object.entries(versions).map((pair) => pair.join(" ")).join(", ");
const amount = (value, quantity) => (quantity.endsWith("_bytes") ? size(value) : count(value));
const limit = (tolerance) => `${+(100 * tolerance).toFixed(3)}%`;

function size(bytes) {
  if (bytes == null) return "–";
  const [unit, name, digits] = [[GIB, "GiB", 2], [MIB, "MiB", 1], [1024, "KiB", 1]].find(([each]) => Math.abs(bytes) >= each) ?? [1, "B", 0];
  return `${(bytes / unit).toFixed(digits)} ${name}`;
}

/** As in the terminal: a bare 0 is agreement to the byte. */
function percent(error) {
  if (error == null) return "–";
  if (error >= data.limits.error) return "estimate only";
  return error ? `${error > 0 ? "+" : "−"}${Math.abs(100 * error).toFixed(Math.abs(error) < 0.1 ? 3 : 1)}%` : "0";
}

function outcomeText({ outcome, error, tolerance }) {
  if (outcome === "equal") return error ? OUTCOMES.equal.words : "equal";
  return OUTCOMES[outcome].words + (tolerance ? ` (${limit(tolerance)})` : "");
}

function checkText(check) {
  const figures = check.problem
    ?? `${percent(check.error)}, ${amount(check.estimated, check.quantity)} estimated and ${amount(check.measured, check.quantity)} measured`;
  return `${figureName(check.type, check.quantity)}: ${figures}; ${outcomeText(check)}. ${check.case.name}, rank ${check.rank}`;
}

// Elements

/** An element, such as h("td.num", {title}, ...children). Strings among the children become text, never markup. */
function h(name, attributes = {}, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
    else if (value != null) element.setAttribute(key, value);
  }
  return fill(element, children);
}

function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter(Boolean));
  return element;
}

/** A heading that ends in > stands over figures. On a phone, each figure carries its heading. */
function table(name, headings, rows) {
  const labels = headings.filter(Boolean).map((text) => [text.replace(/>$/, ""), text.endsWith(">")]);
  for (const row of rows) {
    for (const [column, [label, isFigure]] of labels.entries()) {
      if (isFigure) Object.assign(row.cells[column].dataset, { label });
      row.cells[column].classList.toggle("num", isFigure);
    }
  }
  const head = labels.map(([label, isFigure]) => h(isFigure ? "th.num" : "th", { scope: "col" }, label));
  return h(`table.stack.${name}`, {}, h("thead", {}, h("tr", {}, head)), h("tbody", {}, rows));
}

const td = (...children) => h("td", {}, children);
const link = (href, ...children) => h("a", { href }, children);
const tag = (tone, words) => h(`span.tag.${tone}`, {}, words);
const statusTag = (each) => tag(...STATUSES[each.status]);
const findingTag = (finding) => tag(!finding.fails ? "" : finding.kind === "missing" ? "warn" : "bad", finding.label);
const errorText = (check) => h(`span.outcome.${check.outcome}`, {}, percent(check.error));
const versionTags = (changes) =>
  Object.entries(changes).map(([name, [before, after]]) => [tag("info", `${name} ${before} → ${after}`), " "]);
const legend = (entries) =>
  h("div.legend", {}, entries.map(([attributes, label]) => h("span", {}, h("i", attributes), label)));
const empty = (what) => h("p.empty", {}, `No ${what} matches the filters.`);

/** A card. The title of a view's first card takes the focus when the view opens. */
function card(title, caption, controls, ...content) {
  const header = h("header", {}, h("div", {}, h("h2", { tabindex: -1 }, title), caption && h("p", {}, caption)), controls);
  return h("section.card", {}, header, content);
}

/** Links that set one part of the address to each [value, label]. */
function choices(name, options, current, reset = {}) {
  return h("div.switch", { role: "group", "aria-label": name }, options.map(([value, label]) =>
    h("a", { href: here({ ...reset, [name]: value }), "data-key": `${name} ${value}`, "aria-current": value === current }, label)));
}

/** The gate's findings. `linkOf` gives the address that a finding leads to, if it has one. */
function findingsTable(findings, linkOf) {
  const rows = findings.map((finding) => {
    const href = linkOf(finding), figure = finding.quantity && figureName(finding.type, finding.quantity);
    const subject = finding.kind === "drift" ? `The factor on ${finding.gpu}` : finding.name;
    return h("tr", {}, td(href ? link(href, subject) : subject), td(findingTag(finding)), h("td.strong", {}, figure),
      h("td.dim", {}, finding.detail));
  });
  return table("findings", ["Case", "Finding", "Figure", "Detail"], rows);
}

const checkOf = ({ case: id, rank, type, quantity }) =>
  casesById.get(id)?.checks.find((each) => each.rank === rank && each.type === type && each.quantity === quantity);

function toFinding(finding) {
  const { kind, source, gpu, type, quantity, rank, case: id } = finding, check = checkOf(finding);
  if (kind === "drift") return address({ view: "factors", evidence: source, gpu, type, quantity });
  return check ? toCheck(check) : id && to("case", { id, rank });
}
