// The calibration factors over time, and the list of runs in which something changed.

const trend = { setup: null, figure: null };

/** The stored points are five numbers each: the run, the factor and its interval in millionths, and the cases. */
function points(flat) {
  const list = [];
  for (let at = 0; at < flat.length; at += 5) {
    const factor = 1 + flat[at + 1] / 1e6;
    const [low, high] = [factor - flat[at + 2] / 1e6, factor + flat[at + 3] / 1e6];
    list.push({ run: data.runs[flat[at]], factor, low, high, cases: flat[at + 4] });
  }
  return list.reverse().sort((a, b) => a.run.time - b.run.time);
}

function figuresOf(scope) {
  const name = setupName(scope.setup);
  const figures = scope.figures.map(([type, quantity, flat]) => {
    const list = points(flat);
    for (const point of list) {
      point.regressed = point.run.marks.some(([setup, ofType, ofQuantity, models]) =>
        setup === name && ofType === type && ofQuantity === quantity && (!scope.model || models.includes(scope.model)));
    }
    const last = list.at(-1), width = Math.max(Math.abs(last.high - 1), Math.abs(last.low - 1));
    return { type, quantity, key: `${type} ${quantity}`, points: list, last, width };
  });
  // What regressed last comes first, then the whole rank's figures, then the module types furthest from 1.
  const order = Object.keys(data.quantities);
  return figures.sort((a, b) =>
    b.last.regressed - a.last.regressed || Boolean(a.type) - Boolean(b.type)
    || order.indexOf(a.quantity) - order.indexOf(b.quantity) || b.width - a.width);
}

function drawTrends() {
  const scopes = data.trends.filter((scope) => setupShown(scope.setup) && (scope.model ?? "") === filter.model);
  const weight = (scope) => data.cases.findIndex((each) => setupName(each.setup) === setupName(scope.setup)) >>> 0;
  scopes.sort((a, b) => weight(a) - weight(b));
  const scope = scopes.find((each) => setupName(each.setup) === trend.setup) ?? scopes[0];
  const choose = (name) => (value) => { trend[name] = value; drawTrends(); };
  const severalSystems = unique(scopes.map((each) => each.setup.system)).length > 1;
  const label = ({ system, evidence, gpu }) => `${severalSystems ? `${system}, ` : ""}${evidence}, ${gpu}`;
  const options = scopes.map(({ setup }) => [setupName(setup), label(setup)]);
  fill(byId("trend-setups"), scope && buttons(options, setupName(scope.setup), choose("setup")));

  const figures = scope ? figuresOf(scope) : [];
  const figure = figures.find((each) => each.key === trend.figure) ?? figures[0];
  const rows = figures.map((each) => pickRow(each === figure, () => choose("figure")(each.key),
    h("td", {}, each.type || "Whole rank", h("span.sub", {}, quantityName(each.quantity))),
    h("td", {}, sparkline(each.points)),
    h("td.num", {}, each.last.regressed && h("span.off", { title: "regressed in the latest run" }, "◆ "), each.last.factor.toFixed(4),
      h("span.sub", {}, plural(each.last.cases, "case")))));
  fill(byId("trend-list"), table("table", ["Figure", "Trend", "Latest>"], rows));
  fill(byId("trend-title"), figure && [
    badge(scope.setup.evidence), ` ${figure.type || "Whole rank"}: ${quantityName(figure.quantity)} `,
    h("span.dim", {}, `${scope.setup.system}, ${scope.setup.gpu}`,
      scope.model && `, ${scope.model}, up to the last ${data.modelRuns} runs`)]);
  if (figure) drawTrend(figure.points);
  else emptyPlot("trend-chart", "No factors match the filters.");
}

/** A range around 1 that holds the values, and is wide enough for rounding not to look like movement. */
function factorRange(values) {
  const [low, high] = [Math.min(0.999, ...values), Math.max(1.001, ...values)];
  return [low - (high - low) * 0.12, high + (high - low) * 0.2];
}

function sparkline(list) {
  const [low, high] = factorRange(list.map((point) => point.factor));
  const y = (point) => (22 - (20 * (point.factor - low)) / (high - low)).toFixed(1);
  const path = list.map((point, index) => `${(2 + (60 * index) / (list.length - 1 || 1)).toFixed(1)},${y(point)}`);
  if (list.length === 1) path.push(`8,${y(list[0])}`);
  const holder = h("span");
  holder.innerHTML = `<svg class="spark" width="64" height="24"><path d="M${path.join("L")}"/></svg>`;
  return holder;
}

function hoverText({ run, factor, low, high, cases }) {
  const lines = [`${when(run.time)}${run.commit ? `, commit ${run.commit}` : ""}`,
    `interval ${low.toFixed(4)} to ${high.toFixed(4)}, ${plural(cases, "case")}`, ...run.versions];
  if (run.regressed) lines.push(`Regression: ${run.regressed}`);
  return [`<b>${factor.toFixed(4)}</b>`, ...lines.map(plain)].join("<br>");
}

/** Runs are evenly spaced, so that two in one hour are as easy to tell apart as two in one week. */
function drawTrend(list) {
  const x = list.map((_, index) => index), few = list.length <= 30;
  const of = (name) => list.map((point) => point[name]);
  const marks = (name, test, marker) => {
    const at = x.filter((index) => test(list[index]));
    return at.length ? [{ name, x: at, y: at.map((index) => list[index].factor), mode: "markers", marker, hoverinfo: "skip" }] : [];
  };
  const edge = { x, mode: "lines", line: { width: 0 }, hoverinfo: "skip", showlegend: false };
  const bars = { array: list.map((p) => p.high - p.factor), arrayminus: list.map((p) => p.factor - p.low), thickness: 1 };
  const traces = [
    { ...edge, y: of("low") },
    { ...edge, y: of("high"), fill: "tonexty", fillcolor: "rgba(36, 87, 197, 0.2)" },
    { name: "factor", x, y: of("factor"), mode: few ? "lines+markers" : "lines", error_y: { ...bars, visible: few },
      line: { color: COLOURS.accent, width: 2 }, marker: { size: 7 }, text: list.map(hoverText), hoverinfo: "text" },
    ...marks("regression here", (point) => point.regressed, { symbol: "diamond", size: 12, color: COLOURS.bad }),
    ...marks("regression elsewhere", (point) => point.run.regressed && !point.regressed,
      { symbol: "diamond-open", size: 11, color: COLOURS.bad }),
  ];
  const changed = x.filter((index) => list[index].run.versions.length);
  const dotted = { color: COLOURS.changed, width: 1.2, dash: "dot" };
  if (changed.length) traces.push({ name: "version change", x: [null], y: [null], mode: "lines", line: dotted });
  const shapes = [
    { type: "line", xref: "paper", x0: 0, x1: 1, y0: 1, y1: 1, line: { color: "#aab3c1", width: 1 }, layer: "below" },
    ...changed.map((at) => ({ type: "line", yref: "paper", x0: at, x1: at, y0: 0, y1: 1, line: dotted, layer: "below" })),
  ];
  // Labels stand left of their line, and only where they have room. The hover text has them all.
  const labelled = [];
  for (const at of changed.toReversed()) {
    if (at > list.length / 4 && (labelled.at(-1) ?? Infinity) - at > list.length / 3) labelled.push(at);
  }
  const annotations = labelled.map((at) => ({
    x: at, y: 1, yref: "paper", xanchor: "right", yanchor: "top", align: "right", showarrow: false, bgcolor: "#ffffffcc",
    text: list[at].run.versions.map(plain).join("<br>"), font: { color: "#8a5a00", size: 11 }, xshift: -2,
  }));
  const ticks = x.filter((index) => (list.length - 1 - index) % Math.ceil(list.length / 6) === 0);
  const margin = Math.max(0.4, list.length / 50);
  plot("trend-chart", traces, {
    shapes, annotations, showlegend: true, hovermode: "x",
    xaxis: { tickvals: ticks, ticktext: ticks.map((at) => (few ? when(list[at].run.time).replace(" ", "<br>") : when(list[at].run.time).slice(0, 10))),
      range: [-margin, list.length - 1 + margin], showgrid: false },
    yaxis: { range: factorRange([...of("low"), ...of("high")]), tickformat: ".4f" },
  });
}

function drawChanges() {
  const runs = data.runs.filter((run) => (run.versions.length || run.findings.length)
    && (run.setups.length ? run.setups : [run]).some(setupShown) && (!filter.model || run.models.includes(filter.model)));
  const line = (finding) => h("div", {}, findingTag(finding), sideTag(finding.side), h("b", {}, finding.name),
    ` ${finding.case}${finding.others ? ` and ${finding.others} more` : ""} `, h("span.dim", {}, finding.detail));
  const entries = runs.sort((a, b) => b.time - a.time).map((run) => h("div.change", {},
    h("div", {}, h("b", {}, when(run.time)), h("span.sub", {}, badge(run.evidence), " ", run.commit)),
    h("div", {}, run.versions.map((change) => h("span.tag.changed", {}, change)), run.findings.map(line),
      run.more > 0 && h("div.dim", {}, `and ${run.more} more`),
      !run.findings.length && h("div.dim", {}, "No figure moved."))));
  fill(byId("change-list"), entries.length ? entries : h("p.empty", {}, "No run differs from the one before it."));
}
