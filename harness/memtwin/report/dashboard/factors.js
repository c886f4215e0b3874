// The factors that `memtwin calibrate` gives, and each one's value in the single runs.

/** Order statistics need this many cases for a 95% interval. */
const CASES_FOR_95 = 6;
const DECISIONS = {
  proposed: "It lowers the error on cases left out of the fit.", "no help": "It does not clearly lower the error on cases left out of the fit.",
  unneeded: "The estimate needs no correction.", "too few": "It is not proposed.",
};
const stackText = (stack) => versionsText(data.stacks[stack]) || "versions unknown";
const calibrationName = ({ setup, stack }) => `${setup}; ${stackText(stack)}`;
const mostCases = (calibration) => Math.max(...calibration.factors.map((factor) => factor.cases));

function intervalText({ low, high, cases }) {
  if (cases < data.limits.minCases) return `${plural(cases, "case")}: too few cases for an interval`;
  return `${plural(cases, "case")}, ${cases < CASES_FOR_95 ? "ranging from" : "95% interval"} ${low.toFixed(4)} to ${high.toFixed(4)}`;
}

/** Imports and the recorded runs are one kind of evidence, and are fitted together. */
function shownCalibrations() {
  const [kind, ...gpus] = route.evidence?.split(" ") ?? [], evidence = kind === "imported" ? "recorded" : kind;
  const prominence = (each) => data.sources.findIndex((source) => source.evidence === each.evidence);
  const drifts = (each) => each.factors.some((factor) => driftsIn(standingFor(each), each, factor).length);
  // `calibrate` prints the first calibration of each setup.
  const isNewest = (each) => each === data.calibrations.find(({ setup, model }) => setup === each.setup && model === each.model);
  return data.calibrations.filter((each) => each.factors.length && each.model === (route.model ?? "") && (!route.gpu || each.gpu === route.gpu)
      && (!evidence || each.evidence === evidence) && (!gpus.length || gpus.includes(each.gpu)))
    .sort((a, b) => isNewest(b) - isNewest(a) || drifts(b) - drifts(a) || (b.system === "megatron") - (a.system === "megatron")
      || prominence(a) - prominence(b) || mostCases(b) - mostCases(a));
}

const standingFor = (calibration) => data.findings.filter((finding) => sources.get(finding.source).evidence === calibration.evidence);
const driftsIn = (findings, calibration, factor) => findings.filter((finding) => finding.kind === "drift" && !calibration.model
  && finding.gpu === calibration.gpu && finding.type === (factor.module_type ?? "") && finding.quantity === factor.quantity);

function factorsView() {
  const calibrations = shownCalibrations();
  const calibration = calibrations.find((each) => calibrationName(each) === route.calibration) ?? calibrations[0];
  const caption = ["Measured ÷ estimated, as the median over ", route.model ? "this model's jobs" : ["all jobs, from ", h("code", {}, "memtwin calibrate")],
    ". Above 1, a job needs more than estimated."];
  if (!calibration) return card("Calibration factors", caption, null, empty("factor"));

  const drifted = (factor) => driftsIn(standingFor(calibration), calibration, factor).length, order = Object.keys(data.quantities);
  const factors = calibration.factors.toSorted((a, b) => drifted(b) - drifted(a) || Boolean(a.module_type) - Boolean(b.module_type)
    || order.indexOf(a.quantity) - order.indexOf(b.quantity) || Math.abs(b.factor - 1) - Math.abs(a.factor - 1));
  const factor = factors.find((each) => (each.module_type ?? "") === (route.type ?? "") && each.quantity === route.quantity) ?? factors[0];
  const newest = Math.max(...factors.map((each) => each.time));
  const rows = factors.map((each) => {
    const name = capital(figureName(each.module_type, each.quantity));
    const href = here({ calibration: calibrationName(calibration), type: each.module_type, quantity: each.quantity });
    const remarks = [drifted(each) > 0 && tag("bad", "drifted"), each.probable_defect && tag("bad", "probable defect"),
      !route.model && each.decision === "proposed" && (each.doubt ? tag("warn", "withheld") : tag("info", "proposed")), each.time < newest && tag("warn", `as of ${when(each.time)}`)];
    return h(`tr.${each === factor ? "chosen" : ""}`, {},
      td(h("a", { href, "data-key": name, "aria-current": each === factor }, name), remarks.map((remark) => remark && [" ", remark]),
        h("span.sub", {}, intervalText(each))),
      h("td.num.strong", {}, each.factor.toFixed(4)));
  });
  const onchange = (event) => go(here({ calibration: event.target.value }));
  const picker = h("label.field", {}, "System, evidence, GPU and versions", h("select", { id: "calibration", onchange }, calibrations.map((each) =>
    h("option", { value: calibrationName(each), selected: each === calibration ? "" : null }, `${calibrationName(each)} (${plural(mostCases(each), "job")})`))));
  const drifts = data.findings.filter((finding) => finding.kind === "drift" && matches(finding, { evidence: route.evidence, gpu: route.gpu }));
  return [
    card("Calibration factors", caption, picker, h("div.split", {},
      h("div", { id: "list" }, h("table.factors", {}, h("tbody", {}, rows))),
      h("div", { id: "trend" }, h("h3", {}, `${capital(figureName(factor.module_type, factor.quantity))} on ${calibration.gpu}: ${factor.factor.toFixed(4)}`),
        h("p.dim", {}, `${intervalText(factor)}. `, !route.model && [DECISIONS[factor.decision],
          factor.decision === "proposed" && factor.doubt && ` It is applied only on request, since ${factor.doubt}.`]), trend(calibration, factor)))),
    drifts.length > 0 && card("Factors that drifted", "Each is fitted on the cases that the run shares with its baseline.", null, findingsTable(drifts, toFinding)),
  ];
}

/** The stored points are five numbers each: the sample, the factor and its interval in millionths, and the cases. */
function trendPoints(calibration, factor) {
  const { figures } = data.trends.find(({ setup, model }) => setup === calibration.setup && model === calibration.model) ?? { figures: [] };
  const [, , flat] = figures.find(([type, quantity]) => type === (factor.module_type ?? "") && quantity === factor.quantity) ?? [0, 0, []];
  const points = [];
  for (let at = 0; at < flat.length; at += 5) {
    const [age, stack, jobs] = data.samples[flat[at]], y = 1 + flat[at + 1] / 1e6;
    points.push({ age, run: data.runs[age], stack, jobs, y, low: y - flat[at + 2] / 1e6, high: y + flat[at + 3] / 1e6, cases: flat[at + 4] });
  }
  // Recorded runs of other versions are other calibrations, unless they repeat these very jobs.
  const own = new Set(points.filter((point) => point.stack === calibration.stack).map((point) => point.jobs));
  const ownRuns = new Set(points.filter((point) => point.stack === calibration.stack).map((point) => point.age));
  return points.filter((point) => point.stack === calibration.stack
    || (!ownRuns.has(point.age) && (calibration.evidence !== "recorded" || own.has(point.jobs)))).sort((a, b) => b.age - a.age);
}

/** Runs are evenly spaced, so that two in one hour are as easy to tell apart as two in one week. */
function trend(calibration, factor) {
  const points = trendPoints(calibration, factor);
  if (!points.length) return h("p.empty", {}, `A single model's trend covers only the last ${data.limits.modelRuns} runs.`);
  const lastOf = new Map();
  for (const [x, point] of points.entries()) {
    const previous = lastOf.get(point.jobs), [before, now] = [previous ?? point, point].map(({ stack }) => data.stacks[stack]);
    const changes = Object.keys(now).filter((name) => before[name] !== now[name]).map((name) => `${name} ${before[name] ?? "unknown"} → ${now[name]}`);
    const [drift] = driftsIn(point.run.findings, calibration, factor);
    const text = [`${when(point.run.time)}: ${point.y.toFixed(4)}`, intervalText(point), x > 0 && !previous && "Other jobs than in the runs before, so not comparable",
      changes.join(", "), drift && `Drifted: ${drift.detail}`].filter(Boolean).join(". ");
    Object.assign(point, { x, changes, drift, text });
    lastOf.set(point.jobs, point);
  }
  const few = points.length <= 40, xy = (list) => ({ x: list.map((point) => point.x), y: list.map((point) => point.y), customdata: list.map((point) => point.x) });
  const lines = [...Map.groupBy(points, (point) => point.jobs).values()].map((list) => {
    const reach = (edge) => list.map((point) => (point.cases < data.limits.minCases ? null : Math.abs(point[edge] - point.y)));
    return { name: "factor", ...xy(list), mode: "lines+markers", line: { color: colour("accent"), width: 2 }, marker: { size: few || !list[1] ? 7 : 2 },
      error_y: { array: reach("high"), arrayminus: reach("low"), color: `${colour("accent")}55`, thickness: few ? 6 : 1.5, width: 0 } };
  });
  const drifts = points.filter((point) => point.drift), upgrades = points.filter((point) => point.changes.length);
  const marks = { name: "drift", ...xy(drifts), mode: "markers", marker: { symbol: "diamond", size: 12, color: colour("bad") } };
  const level = (y, line) => ({ type: "line", xref: "paper", x0: 0, x1: 1, y0: y, y1: y, line, layer: "below" });
  const shapes = [level(1, { color: colour("edge"), width: 1 }), level(factor.factor, { color: colour("good"), width: 1.5, dash: "dash" }),
    ...upgrades.map(({ x }) => ({ type: "line", yref: "paper", x0: x, x1: x, y0: 0, y1: 1, line: { color: colour("amber"), width: 1.5, dash: "dot" }, layer: "below" }))];
  // The range is wide enough for rounding not to look like movement.
  const values = [0.999, 1.001, factor.factor, ...points.flatMap((point) => [point.low, point.high])];
  const [low, high] = [Math.min(...values), Math.max(...values)], margin = Math.max(0.4, points.length / 50);
  const ticks = points.filter(({ x }) => (points.length - 1 - x) % Math.ceil(points.length / (phone.matches ? 3 : 6)) === 0);
  const layout = { shapes, hovermode: "x",
    xaxis: { tickvals: ticks.map(({ x }) => x), ticktext: ticks.map(({ run }) => when(run.time).replace(" ", "<br>")), tickangle: 0,
      range: [-margin, points.length - 1 + margin], showgrid: false },
    yaxis: { range: [low - (high - low) * 0.12, high + (high - low) * 0.12], tickformat: ".4f" } };
  const stroke = (style, tint) => ({ style: `height: 0; width: 18px; border-top: 2px ${style} var(--${tint}); border-radius: 0; vertical-align: 3px` });
  return [
    legend([[stroke("solid", "accent"), "single runs, joined if of the same jobs"], [stroke("dashed", "good"), "the factor above"],
      upgrades.length > 0 && [stroke("dotted", "amber"), "versions changed"],
      drifts.length > 0 && [{ style: "background: var(--bad); border-radius: 0; scale: .75; rotate: 45deg" }, "drifted"]].filter(Boolean)),
    chart("The factor in each run", [...lines, marks], layout, points, points.length - 1),
  ];
}
