// The newest errors: the heat map, and estimate against measurement.

const shownQuantity = { heat: "activation_bytes", scatter: "peak_bytes" };
const SHADES = { equal: "#d5ecdf", over: ["#fde5c8", "#f7b267", "#d9480f"], under: ["#d7e6fb", "#8bb5f0", "#2457c5"] };

/** Each rank's figures of one quantity, over some cases. */
function samples(cases, quantity) {
  return cases.flatMap((each) => each.figures.filter((figure) => figure[2] === quantity)
    .map(([rank, type, , estimated, measured]) => ({
      case: each, rank, type, quantity, estimated, measured, error: errorOf(estimated, measured),
      notable: Math.abs(estimated - measured) > data.slack,
      fails: each.failed.some(([ofType, ofQuantity]) => ofType === type && (type ? true : ofQuantity === quantity)),
    })));
}

const sampleLines = (sample) => [
  `${sample.case.name}, rank ${sample.rank}`,
  `${sample.type} ${quantityName(sample.quantity)}: ${percent(sample.error)}`.trim(),
  `twin ${size(sample.estimated)}, ${sample.case.setup.evidence} ${size(sample.measured)}`,
];

function quantitySwitch(panel, quantities, draw) {
  const choose = (quantity) => { shownQuantity[panel] = quantity; draw(); };
  fill(byId(`${panel}-quantity`), buttons(quantities.map((each) => [each, quantityName(each)]), shownQuantity[panel], choose));
}

/** One map for each system and evidence, since each has its own module types and tolerances. */
function drawHeat() {
  quantitySwitch("heat", ["activation_bytes", "forward_peak_bytes"], drawHeat);
  const compared = shownCases().filter((each) => each.figures.length);
  const maps = [...Map.groupBy(compared, ({ setup }) => `${setup.system} ${setup.evidence}`).values()].map(heatMap);
  const swatch = (colour) => `background: ${colour}`;
  const scale = (shades) => `background: linear-gradient(90deg, ${shades}); width: 44px`;
  fill(byId("heat-maps"), !maps.length ? h("p.empty", {}, "No compared case matches the filters.") : [maps, legend([
    [swatch(SHADES.equal), `within ${data.slack / 1024} KiB`],
    [scale(SHADES.over), "twin too high"],
    [scale(SHADES.under), "twin too low; darker past half the tolerance, and past all of it"],
    [`border: 2px solid #18212f`, "fails its check"],
    [swatch("#f1f4f8"), "not used"],
  ])]);
}

function heatMap(cases) {
  const weight = (sample) => sample.fails * 1e6 + (sample.notable ? Math.min(1e3, Math.abs(sample.error)) : 0);
  const totals = ["peak_bytes", "first_step_peak_bytes", "resident_bytes"].flatMap((each) => samples(cases, each));
  const ofTypes = [...Map.groupBy(samples(cases, shownQuantity.heat), (sample) => sample.type)]
    .map(([name, list]) => ({ name, list, worst: weight(largest(list, weight)) }))
    .sort((a, b) => b.worst - a.worst || a.name.localeCompare(b.name));
  const ofRanks = [...Map.groupBy(totals, (sample) => `Whole rank: ${quantityName(sample.quantity)}`)]
    .map(([name, list]) => ({ name, list }));
  const settings = unique(cases.map((each) => each.parallel)).sort((a, b) => a.localeCompare(b, "en", { numeric: true }));
  const rows = [...ofRanks, ...ofTypes].map(({ name, list }) => {
    const cells = Map.groupBy(list, (sample) => sample.case.parallel);
    return h("tr", {}, h("th", {}, list[0].type ? name : h("b", {}, name)),
      settings.map((setting) => h("td", {}, cells.has(setting) && heatCell(largest(cells.get(setting), weight)))));
  });
  const head = h("tr", {}, h("th"), settings.map((setting) => h("th", {}, h("span", {}, setting))));
  const { system, evidence } = cases[0].setup;
  const width = `width: min(100%, ${260 + 72 * settings.length}px)`;
  return h("div", { style: width }, h("h3", {}, badge(evidence), ` ${system} `, h("span.dim", {}, plural(cases.length, "case"))),
    h("div.scroll", {}, h(`table.map.${settings.length > 12 ? "wide" : ""}`, {}, h("thead", {}, head), h("tbody", {}, rows))));
}

function heatCell(sample) {
  const tolerance = data.tolerances[sample.case.setup.evidence] ?? data.tolerances.cuda;
  const amount = Math.abs(100 * sample.error), limit = 100 * (sample.type ? tolerance.activations : tolerance.peak);
  const level = sample.notable ? (amount > limit / 2) + (amount > limit) : 0;
  const colour = sample.notable ? SHADES[sample.error > 0 ? "over" : "under"][level] : SHADES.equal;
  const figure = amount > 999 ? ">999" : amount.toFixed(amount < 10 ? 1 : 0);
  const title = sampleLines(sample).join("\n");
  const style = `background: ${colour}; color: ${level === 2 ? "#fff" : "inherit"}`;
  return h(`button.${sample.fails ? "fails" : ""}`, { style, title, "aria-label": title, onclick: () => openCase(sample.case, sample.rank, sample.quantity) },
    sample.notable && amount >= 0.05 && `${sample.error > 0 ? "+" : "−"}${figure}`);
}

function drawScatter() {
  quantitySwitch("scatter", ["peak_bytes", "first_step_peak_bytes", "resident_bytes", "activation_bytes"], drawScatter);
  const all = samples(shownCases(), shownQuantity.scatter).filter((sample) => sample.estimated && sample.measured > data.slack);
  if (!all.length) {
    for (const id of ["scatter-chart", "residual-chart"]) emptyPlot(id, "No such figure matches the filters.");
    return;
  }
  const groups = [...Map.groupBy(all, (sample) => sample.case.setup.evidence)];
  const traces = (y) => groups.map(([evidence, list]) => ({
    name: plain(evidence), mode: "markers", x: list.map((sample) => sample.measured), y: list.map(y), hoverinfo: "text",
    text: list.map((sample) => sampleLines(sample).map(plain).join("<br>")),
    marker: { size: 8, opacity: 0.7, color: EVIDENCE_COLOURS[evidence], line: {
      width: list.map((sample) => (sample.fails ? 3 : 0.5)), color: list.map((sample) => (sample.fails ? COLOURS.bad : "#fff")),
    } },
  }));
  const sizes = all.flatMap((sample) => [sample.estimated, sample.measured]);
  const [low, high] = [largest(sizes, (each) => -each) / 1.5, largest(sizes, (each) => each) * 1.5];
  const octaves = Math.log2(high / low), stride = Math.ceil(octaves / 7), steps = octaves < 3 ? [1, 1.25, 1.5] : [1];
  const tickvals = Array.from({ length: 50 }, (_, power) => steps.map((step) => step * 2 ** (power * stride)))
    .flat().filter((each) => each >= low && each <= high);
  const bytes = (title) => ({ title: { text: title }, type: "log", range: [Math.log10(low), Math.log10(high)], tickvals,
    ticktext: tickvals.map((each) => size(each).replace(/\.0+ /, " ")) });
  const guide = (y) => ({ x: [low, high], y, mode: "lines", line: { color: "#aab3c1", width: 1 }, hoverinfo: "skip", showlegend: false });
  const reach = 1.2 * Math.max(0.001, Math.abs(largest(all, (sample) => Math.abs(sample.error)).error));

  plot("scatter-chart", [guide([low, high]), ...traces((sample) => sample.estimated)],
    { showlegend: true, xaxis: bytes("measured"), yaxis: bytes("twin") });
  plot("residual-chart", [guide([0, 0]), ...traces((sample) => sample.error)],
    { showlegend: true, xaxis: bytes("measured"), yaxis: { title: { text: "error" }, tickformat: "+.2%", range: [-reach, reach] } });
  for (const id of ["scatter-chart", "residual-chart"]) {
    byId(id).on("plotly_click", ({ points: [point] }) => {
      const sample = groups[point.curveNumber - 1][1][point.pointIndex];
      openCase(sample.case, sample.rank);
    });
  }
}
