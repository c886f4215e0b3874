// Plotly charts that the keyboard and a finger can use: no tooltips and no zoom, but a line of text below.

const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);

/**
 * `points` are {x, y, text, href}, in the order in which the arrow keys visit them, from `start`. A trace's
 * `customdata` holds the numbers of its points.
 */
function chart(label, traces, { xaxis, yaxis, ...layout }, points, start = 0) {
  const readout = h("p.readout", { "aria-live": "polite" });
  let current = start;
  const describe = ({ text, href }) => fill(readout, text, href && [". ", link(href, "Open the case")]);
  const onAxis = (value, axis) => (axis.type === "log" ? Math.log10(value) : value);
  const frame = ({ x, y }) => [{ x: onAxis(x, xaxis), y: onAxis(y, yaxis), text: " ", showarrow: false, width: 12, height: 12, bordercolor: colour("ink") }];
  const show = (index) => {
    if (index === current || !points[index]) return;
    const point = points[(current = index)];
    describe(point);
    Plotly.relayout(plot, { annotations: frame(point) });
  };
  const open = () => points[current].href && go(points[current].href);
  const onkeydown = (event) => {
    const next = { ArrowLeft: current - 1, ArrowRight: current + 1, Home: 0, End: points.length - 1 }[event.key];
    if (event.key === "Enter") open();
    if (next === undefined || event.altKey || event.metaKey) return;
    event.preventDefault();
    show(next);
  };
  const name = `${label}. The left and right arrows step through its points.`;
  const plot = h("div.chart", { tabindex: 0, role: "application", "aria-label": name, "data-key": label, onkeydown });

  const axis = { gridcolor: colour("soft"), zeroline: false, automargin: true, fixedrange: true };
  plot.onceShown = () => {
    // Plotly is most of the page, and only two views need it.
    if (!window.Plotly) document.head.append(h("script", {}, byId("plotly").textContent));
    Plotly.newPlot(plot, traces.map((trace) => ({ hoverinfo: trace.customdata ? "none" : "skip", ...trace })), {
      margin: { l: 8, r: 12, t: 12, b: 8 },
      font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: colour("dim") },
      hovermode: "closest", dragmode: false, showlegend: false,
      xaxis: { ...axis, ...xaxis }, yaxis: { ...axis, ...yaxis }, annotations: frame(points[start]), ...layout,
    }, { displayModeBar: false, responsive: true, doubleClick: false });
    plot.on("plotly_hover", (event) => show(event.points[0].customdata));
    plot.on("plotly_click", (event) => {
      show(event.points[0].customdata);
      // A finger cannot hover, so its tap only describes the point.
      if (matchMedia("(hover: hover)").matches) open();
    });
  };
  describe(points[start]);
  return h("div", {}, plot, readout);
}
