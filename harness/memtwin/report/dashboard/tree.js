// A case's modules: the check of each module type, and the tree in which a link can point at one module.

const TREE_QUANTITIES = [...MODULE_QUANTITIES, "parameters"];

function modulesCard(each) {
  const quantity = TREE_QUANTITIES.includes(route.quantity) ? route.quantity : TREE_QUANTITIES[0];
  const checks = each.checks.filter((check) => check.type && check.quantity === quantity).sort(worstFirst);
  const ranks = each.ranks.filter((rank) => rank.tree.length);
  const rank = ranks.find((one) => String(one.rank) === route.rank) ?? ranks.find((one) => one.rank === checks[0]?.rank) ?? ranks[0];
  const own = checks.filter((check) => check.rank === rank.rank), chosen = own.find((check) => check.type === route.type);
  const typeRows = own.map((check) => h("tr", {}, td(link(toCheck(check), typeName(check.type, quantity))), td(amount(check.estimated, quantity)),
    td(amount(check.measured, quantity)), td(errorText(check)), h("td.dim", {}, check.problem ?? outcomeText(check))));
  return [
    card("Modules", "One forward pass of one micro-batch. A module's figure includes its children. A shaded row differs, or changed since the baseline.",
      h("div.switches", {}, choices("quantity", TREE_QUANTITIES.map((name) => [name, quantityName(name)]), quantity),
        ranks.length > 1 && choices("rank", ranks.map((one) => [one.rank, `rank ${one.rank}`]), rank.rank, { module: null, type: null })),
      moduleTree(treeNodes(rank.tree, quantity), quantity, rank, chosen)),
    own.length > 0 && card(`Module types: ${quantityName(quantity)} on rank ${rank.rank}`, quantity === "forward_peak_bytes"
      ? "The checks behind the map. The module that differs most stands for its type."
      : "The checks behind the map. Each is the sum over a type's modules, without their children.", null,
    table("types", ["Module type", "Estimated>", "Measured>", "Error>", "Result"], typeRows)),
  ];
}

/** `sides` are the estimated and the measured figure, and then the same two in the baseline. */
function treeNodes(rows, quantity) {
  const above = [];
  return rows.map(([depth, name, times, type, ...figures]) => {
    const parent = above[depth - 1], sides = figures[TREE_QUANTITIES.indexOf(quantity)];
    const oneSided = rows[0][4][1] != null && (figures[0][0] == null) !== (figures[0][1] == null);
    const differs = oneSided || [[0, 1], [0, 2], [1, 3]].some(([a, b]) => apart(sides[a], sides[b], quantity));
    const [first, last] = times > 1 ? name.split("-") : [name, name];
    const covers = (step) => step === first || (times > 1 && +first <= +step && +step <= +last);
    if (parent) parent.hasChildren = true;
    return (above[depth] = { depth, name, times, type, sides, differs, parent, covers, steps: [...(parent?.steps ?? []), first] });
  });
}

/** A module is named as in the reports: `decoder.layers.2.mlp`, `decoder of chunk 1` or `the model`. */
const moduleName = ([chunk, ...path]) => (path.join(".") || "the model") + (+chunk ? ` of chunk ${chunk}` : "");

/** The row of the module that the address names, or else the nearest above it; or else the first of its type. */
function targetNode(nodes) {
  if (!route.module) return route.type && (nodes.find((node) => node.type === route.type && node.differs) ?? nodes.find((node) => node.type === route.type));
  const [, path, chunk = "0"] = route.module.match(/^(.*?)(?: of chunk (\d+))?$/s);
  let found;
  for (const step of [chunk, ...(path === "the model" ? [] : path.split("."))]) {
    const child = nodes.find((node) => node.parent === found && node.covers(step));
    if (!child) break;
    found = child;
  }
  return found;
}

/** The first levels start open, and so does the way to the target and to every module that differs. */
function moduleTree(nodes, quantity, rank, check) {
  const target = targetNode(nodes), chunks = nodes.filter((node) => !node.depth);
  for (const node of nodes.toReversed()) {
    node.leads ||= node.differs || node === target;
    if (node.parent && node.leads) node.parent.leads = node.parent.open = true;
    node.open ||= node.depth < (phone.matches ? 3 : 4);
  }
  const changed = nodes.some(({ sides }) => sides[2] != null && (sides[0] !== sides[2] || sides[1] !== sides[3]));
  const update = () => {
    for (const { row, parent } of nodes) row.hidden = Boolean(parent) && (parent.row.hidden || !parent.open);
  };
  for (const node of nodes) {
    const { depth, name, times, type, sides: [estimated, measured, ...before] } = node;
    const label = (depth ? name : chunks.length > 1 || times > 1 ? `chunk ${name}` : "model") + (times > 1 ? ` (each of ${times})` : "");
    const onclick = (event) => {
      event.target.ariaExpanded = node.open = !node.open;
      update();
    };
    const href = here({ rank: rank.rank, quantity, module: moduleName(node.steps), type: null });
    const error = estimated == null || measured == null ? null : measured ? estimated / measured - 1 : estimated && Infinity;
    node.row = h(`tr.${node.differs ? "differs" : ""}.${node === target ? "chosen" : ""}`, { style: `--depth: ${depth}` },
      td(node.hasChildren && h("button.fold", { "aria-expanded": node.open, "aria-label": `Children of ${label}`, onclick }),
        h(`a.${node === target ? "target" : ""}`, { href, "data-key": `module ${node.steps}` }, label), " ", h("span.dim", {}, type),
        node === target && check && h("span.sub", {}, `The check of ${figureName(check.type, quantity)}: `, errorText(check), `, ${outcomeText(check)}`)),
      td(amount(estimated, quantity)), td(amount(measured, quantity)),
      td(h(`span.${apart(estimated, measured, quantity) ? "strong" : "dim"}`, {}, percent(error))), changed && changeCells(node.sides, before, quantity));
  }
  update();
  return table("tree", ["Module", "Estimated>", "Measured>", "Error>", ...(changed ? CHANGE_HEADINGS : [])], nodes.map((node) => node.row));
}
