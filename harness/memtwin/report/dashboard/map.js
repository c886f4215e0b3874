// The heat map of errors by parallel setting and module type.

const ALL_SETTINGS = "All settings";

function mapView() {
  const compared = shownCases({ ...route, evidence: "" }).filter((each) => each.checks.length);
  const hasModules = (each) => each.checks.some((check) => check.type);
  // Each source has its own tolerances, and so its own map.
  const evidence = route.evidence ?? (compared.find(hasModules) ?? compared[0])?.source;
  const cases = compared.filter((each) => each.source === evidence), modules = cases.some(hasModules);
  const quantity = MODULE_QUANTITIES.includes(route.quantity) ? route.quantity : MODULE_QUANTITIES[0];
  const isShown = (check) => RANK_QUANTITIES.includes(check.quantity) || check.quantity === quantity;
  const all = cases.flatMap((each) => each.checks), checks = all.filter(isShown).sort(worstFirst);
  const elsewhere = unique(all.filter((check) => check.outcome === "fails" && !isShown(check)).map((check) => quantityName(check.quantity)));
  const options = unique([...compared.map((each) => each.source), evidence].filter(Boolean)).map((id) => [id, sourceTitle(id)]);
  const controls = h("div.switches", {}, choices("evidence", options, evidence),
    modules && choices("quantity", MODULE_QUANTITIES.map((each) => [each, quantityName(each)]), quantity));
  const rows = mapRows(checks, evidence);
  return card("Error by parallel setting and module type",
    "Each cell is the error of its worst check, in percent, and leads to its cases. The worst rows and columns come first.",
    null, controls,
    !checks.length ? empty("compared case") : [
      !modules && h("p.note", {}, sources.get(evidence).evidence === "recorded"
        ? "There are no module types here, since a recorded run has only each rank's totals."
        : "There are no module types here, since these cases have no measured modules."),
      elsewhere.length > 0 && h("p.note.bad", {}, link(to("cases", { evidence, status: "fail" }), "Some cases"),
        ` fail on figures that this map does not show: ${listed(elsewhere)}.`),
      legend(Object.entries(OUTCOMES).map(([outcome, { words }]) => [{ class: `cell ${outcome}` }, words])),
      phone.matches ? mapList(rows) : mapGrid(rows),
    ]);
}

/** [setting, cells by column], from checks that are sorted worst first. The first row has every column. */
function mapRows(checks, evidence) {
  const ordered = [...RANK_QUANTITIES.flatMap((name) => checks.filter((check) => check.quantity === name)), ...checks.filter((check) => check.type)];
  const bySetting = Map.groupBy(ordered, (check) => check.case.parallel);
  const row = (parallel, own) => [parallel ?? ALL_SETTINGS,
    new Map([...Map.groupBy(own, (check) => typeName(check.type, check.quantity) || capital(quantityName(check.quantity)))].map(([column, [check]]) =>
      [column, { check, href: to("cases", { evidence, parallel, type: check.type, quantity: check.quantity }) }]))];
  return [row(null, ordered), ...unique(checks.map((check) => check.case.parallel)).map((each) => row(each, bySetting.get(each)))];
}

/** A figure short enough for a cell. */
function cellText({ error, outcome, problem }) {
  if (outcome === "equal") return "";
  const share = Math.abs(100 * error);
  if (problem) return "!";
  if (share > 999) return error < data.limits.error ? "999+" : "∞";
  return share < 0.05 ? "≈0" : `${error > 0 ? "+" : "−"}${share.toFixed(share < 9.95 ? 1 : 0)}`;
}

function mapGrid(rows) {
  const columns = [...rows[0][1]], readout = h("p.readout.pinned", {}, "Point at a cell, or move through the map with the arrow keys.");
  const describe = ({ target }) => target.matches("a") && fill(readout, target.ariaLabel);
  const wide = columns.length > 8;
  const cell = (setting, { check, href }) =>
    h(`a.cell.${check.outcome}`, { href, tabindex: -1, "aria-label": `${setting}, ${checkText(check)}` }, wide ? cellText(check) : percent(check.error));
  const head = h("tr", {}, h("td"), columns.map(([name, { check }]) => h(`th.${check.type ? "" : "total"}`, { scope: "col" }, h("span", {}, name))));
  const body = rows.map(([setting, cells]) =>
    h("tr", {}, h("th", { scope: "row" }, setting), columns.map(([name]) => td(cells.has(name) && cell(setting, cells.get(name))))));
  // The map is one stop for the Tab key, which comes back to the cell that it left.
  const onfocusin = (event) => {
    grid.querySelector("[tabindex='0']").tabIndex = -1;
    event.target.tabIndex = 0;
    describe(event);
  };
  const grid = h(`table.map.${wide ? "wide" : ""}`, { onfocusin, onmouseover: describe, onkeydown: moveInMap },
    h("thead", {}, head), h("tbody", {}, body));
  grid.querySelector("a").tabIndex = 0;
  return [h("div.frame", {}, grid), readout];
}

/** An arrow goes to the next cell that has a figure; Home and End to the ends of the row. */
function moveInMap(event) {
  const cell = event.target.closest("td"), row = cell.parentElement;
  const across = [...row.cells], down = [...row.parentElement.rows].map((each) => each.cells[cell.cellIndex]);
  const after = (cells) => cells.slice(cells.indexOf(cell) + 1);
  const way = { ArrowRight: after(across), ArrowLeft: after(across.toReversed()), ArrowDown: after(down),
    ArrowUp: after(down.toReversed()), Home: across, End: across.toReversed() }[event.key];
  if (!way || event.altKey || event.metaKey) return;
  event.preventDefault();
  way.map((each) => each.querySelector("a")).find(Boolean)?.focus();
}

/** A phone has no room for the columns, so each row opens to its cells. */
function mapList(rows) {
  return h("div.map-list", {}, rows.map(([setting, cells]) => {
    const worst = worstOf([...cells.values()].map(({ check }) => check));
    const chips = [...cells].map(([name, { check, href }]) =>
      h(`a.cell.${check.outcome}`, { href }, name, " ", h("b", {}, check.outcome === "equal" ? "=" : percent(check.error))));
    return h("details", {},
      h("summary", {}, setting, h(`span.cell.${worst.outcome}`, {}, worst.outcome === "equal" ? "=" : percent(worst.error))), h("div", {}, chips));
  }));
}
