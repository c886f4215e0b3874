// Estimate against measurement.

const POINT_COLOURS = { within: "good", unjudged: "workspace", expected: "amber", fails: "bad" };

function scatterView() {
  const quantities = [...RANK_QUANTITIES, ...MODULE_QUANTITIES];
  const quantity = quantities.includes(route.quantity) ? route.quantity : quantities[0];
  const checks = shownCases().flatMap((each) => each.checks)
    .filter((check) => check.quantity === quantity && check.estimated && check.measured > data.limits.slack).sort(worstFirst);
  const unit = MODULE_QUANTITIES.includes(quantity) ? "module type on each rank" : "rank";
  return card("Estimate against measurement",
    `A point for each ${unit} of each case. On the line, the two agree; below it, the job needs more than estimated.`,
    choices("quantity", quantities.map((each) => [each, quantityName(each)]), quantity),
    checks.length ? scatterCharts(checks) : empty("such figure"));
}

function scatterCharts(checks) {
  const kindOf = (check) => (check.outcome === "equal" ? "within" : check.outcome);
  const groups = [...Map.groupBy(checks.keys(), (index) => `${kindOf(checks[index])} ${checks[index].case.real}`).values()].map((indices) => {
    const { real } = checks[indices[0]].case, kind = kindOf(checks[indices[0]]);
    return { indices, real, tint: colour(POINT_COLOURS[kind]), name: `${OUTCOMES[kind].words}, ${real ? "on a GPU" : "without a GPU"}` };
  });
  const sizes = checks.flatMap((check) => [check.estimated, check.measured]).sort((a, b) => a - b);
  const [low, high] = [sizes[0] / 1.5, sizes.at(-1) * 1.5], stride = Math.ceil(Math.log2(high / low) / 5);
  const tickvals = Array.from({ length: 50 }, (_, power) => 2 ** (power * stride)).filter((each) => each >= low && each <= high);
  const bytes = (text) => ({ title: { text, standoff: 10 }, type: "log", range: [Math.log10(low), Math.log10(high)], tickvals,
    ticktext: tickvals.map((each) => size(each).replace(/\.0+ /, " ")) });
  const reach = 1.15 * checks.reduce((most, check) => Math.max(most, Math.abs(check.error)), 0.001);

  const plot = (label, y, agreement, yaxis) => {
    const points = checks.map((check) => ({ x: check.measured, y: y(check), text: capital(checkText(check)), href: toCheck(check) }));
    const traces = groups.toReversed().map(({ indices, real, tint, name }) => ({
      name, mode: "markers", x: indices.map((at) => points[at].x), y: indices.map((at) => points[at].y), customdata: indices,
      marker: { size: 7, opacity: 0.75, color: tint, symbol: real ? "circle" : "circle-open" },
    }));
    const guide = { x: [low, high], y: agreement, mode: "lines", line: { color: colour("edge"), width: 1 } };
    return chart(label, [guide, ...traces], { xaxis: bytes("measured"), yaxis }, points);
  };
  return [
    legend(groups.map(({ real, tint, name }) => [{ style: `border: 2px solid ${tint}; border-radius: 50%; background: ${real ? tint : "none"}` }, name])),
    h("div.halves", {},
      plot("Estimate against measurement", (check) => check.estimated, [low, high], bytes("estimated")),
      plot("Error against measurement", (check) => check.error, [0, 0], { title: { text: "error" }, tickformat: "+.2~%", range: [-reach, reach] })),
  ];
}
