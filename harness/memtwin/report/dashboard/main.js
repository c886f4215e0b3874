// Draws the view that the address names, with its filters, and keeps the focus and the scroll where a reader expects them.

const VIEWS = new Map([
  ["overview", { tab: "Overview", draw: overview, filters: [] }],
  ["map", { tab: "Map", draw: mapView, filters: ["search", "gpu", "model"] }],
  ["scatter", { tab: "Scatter", draw: scatterView, filters: SHARED_FILTERS }],
  ["cases", { tab: "Cases", draw: casesView, filters: [...SHARED_FILTERS, "status"] }],
  ["case", { under: "cases", draw: caseView, filters: [] }],
  ["factors", { tab: "Factors", draw: factorsView, filters: ["evidence", "gpu", "model"] }],
  ["changes", { tab: "Changes", draw: changesView, filters: SHARED_FILTERS }],
]);
const FILTERS = VIEWS.get("cases").filters;
const TITLE = document.title;
/** The address of the view on the screen. */
let drawn = null;

/** A filter offers the values that the other filters leave, and its own value even if they leave none. */
function filterOptions(name) {
  const others = { ...route, [name]: "", ...(route.view === "factors" && { search: "" }) };
  const found = shownCases(others).map((each) => (name === "evidence" ? each.source : each[name]));
  const values = unique([...found, route[name]].filter(Boolean));
  const label = { evidence: sourceTitle, status: (status) => STATUSES[status]?.[1] ?? status }[name] ?? String;
  const options = (name === "evidence" ? values : values.sort(natural)).map((value) => h("option", { value }, label(value)));
  return [h("option", { value: "" }, "All"), options];
}

function drawControls(view) {
  fill(byId("tabs"), [...VIEWS].filter(([, { tab }]) => tab).map(([name, { tab }]) =>
    h("a", { href: name === "overview" ? "#" : to(name), "data-key": name, "aria-current": name === (view.under ?? route.view) ? "page" : null }, tab)));
  byId("filters").hidden = !view.filters.length;
  for (const name of FILTERS) {
    const control = byId(name);
    control.parentElement.hidden = !view.filters.includes(name);
    if (name !== "search" && view.filters.includes(name)) fill(control, filterOptions(name));
    if (control.value !== (route[name] ?? "")) control.value = route[name] ?? "";
  }
  byId("clear").hidden = !view.filters.some((name) => route[name]);
  byId("clear").href = here(Object.fromEntries(view.filters.map((name) => [name, null])));
}

/** What tells an element apart after the view is drawn again. */
const keyOf = (element) => element.id || element.dataset.key || element.getAttribute("href");

function focusOn(key) {
  const element = key && [...document.querySelectorAll("a, select, input, .chart")].find((each) => keyOf(each) === key);
  for (let fold = element?.closest?.("details"); fold; fold = fold.parentElement.closest("details")) fold.open = true;
  if (element) element.focus({ preventScroll: true });
  return element === document.activeElement;
}

function draw() {
  const before = route, isFirst = drawn === null, left = { key: keyOf(document.activeElement), top: scrollY, list: byId("list")?.scrollTop };
  route = Object.fromEntries([...new URLSearchParams(location.hash.slice(1))].filter(([, value]) => value));
  drawn = location.hash;
  if (!VIEWS.has(route.view)) route = { view: "overview" };
  const view = VIEWS.get(route.view);
  drawControls(view);
  for (const plot of document.querySelectorAll(".chart")) Plotly.purge(plot);
  fill(byId("view"), view.draw());
  for (const plot of document.querySelectorAll(".chart")) plot.onceShown();
  document.title = route.view === "overview" ? TITLE : `${view.tab ?? casesById.get(route.id)?.name ?? "Case"} · ${TITLE}`;

  // Back returns to the place that was left; a change within a view stays put; a new view starts at its top.
  const place = history.state ?? (before.view === route.view && before.id === route.id ? left : { top: 0 });
  const focused = focusOn(place.key), target = document.querySelector(".target"), list = byId("list");
  scrollTo(0, place.top);
  if (list) {
    const { offsetTop } = list.querySelector(".chosen"), top = place.list ?? 0;
    list.scrollTop = top <= offsetTop && offsetTop < top + list.clientHeight - 20 ? top : offsetTop - 60;
  }
  if (target && !history.state && !(focused && document.activeElement.dataset.key)) {
    target.focus({ preventScroll: true });
    target.scrollIntoView({ block: "center" });
  } else if (!focused && !isFirst) {
    byId("view").querySelector("h1, h2").focus({ preventScroll: true });
  }
}

/** Notes the place in this entry of the browser's history, for Back. */
const remember = (element) => history.replaceState({ key: keyOf(element), top: scrollY, list: byId("list")?.scrollTop }, "");

function go(href, { replace = false } = {}) {
  remember(document.activeElement);
  history[replace ? "replaceState" : "pushState"](null, "", href);
  draw();
}

for (const name of FILTERS) {
  // A search is one step for Back, however many keys it took.
  byId(name).addEventListener(name === "search" ? "input" : "change", ({ target }) =>
    go(here({ [name]: target.value }), { replace: name === "search" && Boolean(route.search && target.value) }));
}
addEventListener("click", ({ target }) => target.closest("a") && remember(target.closest("a")));
addEventListener("hashchange", draw);
phone.addEventListener("change", () => go(location.hash || "#", { replace: true }));
history.scrollRestoration = "manual";
draw();
