// The filters, which redraw every panel below the gate's result.

function drawAll() {
  const cases = shownCases(), kinds = unique(cases.map((each) => each.setup.evidence));
  fill(byId("showing"), `${plural(cases.length, "case")} `, kinds.map((kind) => [badge(kind), " "]),
    kinds.length === 1 && h("span.dim", {}, data.evidence[kinds[0]]));
  for (const draw of [drawTrends, drawHeat, drawScatter, drawCases, drawChanges]) draw();
}

function clearFilters() {
  for (const name of Object.keys(filter)) filter[name] = byId(name).value = "";
  drawAll();
}

for (const name of Object.keys(filter)) {
  const values = [...data.cases, ...data.trends].map((each) => (name === "model" ? each.model : each.setup[name]));
  const options = unique(values.filter(Boolean)).sort().map((value) => h("option", { value }, value));
  fill(byId(name), h("option", { value: "" }, "All"), options).onchange = (event) => {
    filter[name] = event.target.value;
    drawAll();
  };
}

for (const link of document.querySelectorAll("[data-case]")) {
  const { case: name, time } = link.dataset;
  link.onclick = () => openCase(data.cases.find((each) => each.name === name && each.time === Number(time)));
}

drawAll();
