// The list of cases, and one case in full: its stages, what its peak is made of, and its module tree.

const opened = { case: null, rank: null, quantity: null };
const TREE_QUANTITIES = ["activation_bytes", "forward_peak_bytes", "parameters"];
const PART_COLOURS = ["#2f4b7c", "#4f7fc9", "#1f9484", "#dd7a1f", "#8590a3", "#a23b7c", "#6b8e23", "#7a3ec8"];
const PARTS = unique(["weights", "gradients", "optimizer", "activations", "workspace",
  ...data.cases.flatMap((each) => each.ranks.flatMap((rank) => rank.parts.flatMap((parts) => Object.keys(parts ?? {}))))]);

/** A rank's peak, or else the nearest figure that was measured: [quantity, [twin, measured, and the baseline's two]]. */
const headlineOf = (rank) => Object.entries(rank.totals)[0] ?? ["peak_bytes", []];

function worstError(each) {
  const errors = each.ranks.map((rank) => headlineOf(rank)[1]).filter((pair) => pair.length).map(([a, b]) => errorOf(a, b));
  return errors.length ? largest(errors, Math.abs) : NaN;
}

/** The colour and the words of each status but a pass. */
const STATUS_TAGS = {
  fail: ["bad", "past tolerance"], error: ["bad", "not compared"], "unexpected pass": ["bad", "unexpected pass"],
  "expected failure": ["changed", "expected failure"], skipped: ["plain", "skipped"], "not run": ["plain", "not run"],
};

function statusTag(each) {
  const [colour, words] = STATUS_TAGS[each.status] ?? (each.regressed ? ["bad", "regressed"] : ["good", "pass"]);
  return h(`span.tag.${colour}`, {}, words);
}

function openCase(each, rank = null, quantity = null) {
  if (!shownCases().includes(each)) clearFilters();
  Object.assign(opened, { case: each, rank, quantity });
  drawCases();
  const list = byId("case-list");
  list.scrollTop = list.querySelector("[aria-selected=true]").offsetTop - 100;
  byId("cases").scrollIntoView();
}

function drawCases() {
  const gravity = (each) => 4 * each.regressed + 2 * (each.status !== "pass") + Boolean(each.side);
  const errorSize = (each) => (each.ranks.length ? Math.abs(worstError(each)) : Number.MAX_VALUE);
  const cases = shownCases().sort((a, b) => gravity(b) - gravity(a) || errorSize(b) - errorSize(a));
  const current = cases.includes(opened.case) ? opened.case : cases[0];
  const choose = (each) => () => { Object.assign(opened, { case: each, rank: null, quantity: null }); drawCases(); };
  const rows = cases.map((each) => pickRow(each === current, choose(each),
    h("td", {}, h("span.name", {}, each.name),
      h("span.sub", {}, badge(each.setup.evidence), " ", [each.setup.gpu, each.parallel].filter(Boolean).join(", "))),
    h("td.num", {}, statusTag(each), h("span.sub", {}, percent(worstError(each))))));
  fill(byId("case-list"), table("table", ["Case", "Peak error>"], rows));
  fill(byId("case"), current ? caseDetail(current) : h("p.empty", {}, "No case matches the filters."));
}

function caseDetail(each) {
  const { evidence, gpu } = each.setup;
  const versions = Object.entries(each.versions).map((pair) => pair.join(" "));
  const chosen = each === opened.case ? opened : {};
  const quantity = [chosen.quantity, ...each.findings.map((finding) => finding.quantity), "activation_bytes"]
    .find((name) => TREE_QUANTITIES.includes(name));
  const rank = each.ranks.find((one) => one.rank === chosen.rank)
    ?? each.ranks.find((one) => one.tree.some((row) => differs(row, quantity))) ?? each.ranks[0];
  const choose = (name) => (value) => {
    Object.assign(opened, { case: each, rank: rank.rank, quantity, [name]: value });
    drawCases();
  };
  const findings = each.findings.map((finding) => h("tr", {}, h("td", {}, findingTag(finding)),
    h("td.strong", {}, finding.name), h("td", {}, sideTag(finding.side)), h("td.dim", {}, finding.detail)));
  const listed = (rows) => h("div.scroll", {}, h("table.findings", {}, h("tbody", {}, rows)));
  return [
    h("h3", {}, each.name, " ", statusTag(each)),
    h("p.dim", {}, badge(evidence), ` ${data.evidence[evidence] ?? ""}`),
    h("p.sub", {}, [when(each.time), gpu, each.parallel, ...versions].filter(Boolean).join(" · ")),
    each.source && h("p.sub", {}, `Source: ${each.source}`),
    findings.length > 0 && listed(findings.slice(0, 4)),
    findings.length > 4 && h("details.more", {}, h("summary", {}, `${findings.length - 4 + each.more} more`), listed(findings.slice(4))),
    rank && [h("h4", {}, "Stages"), stages(each), peakParts(each)],
    rank?.tree.length > 0 && [
      h("h4", {}, "Modules ", h("span.dim", {}, "for one forward pass, children included")),
      h("div.switches", {},
        h("div.switch", {}, buttons(TREE_QUANTITIES.map((name) => [name, quantityName(name)]), quantity, choose("quantity"))),
        h("div.switch", {}, buttons(each.ranks.map((one) => [one.rank, `rank ${one.rank}`]), rank.rank, choose("rank")))),
      moduleTree(rank.tree, quantity, evidence),
    ],
    each.job && h("details.more", {}, h("summary", {}, "The job"), h("pre", {}, jobText(each.job))),
  ];
}

function jobText(job, indent = "") {
  const nested = (value) => value && typeof value === "object" && !Array.isArray(value);
  return Object.entries(job).map(([key, value]) =>
    `${indent}${key}:${nested(value) ? `\n${jobText(value, `${indent}  `)}` : ` ${[value].flat().join(" ")}`}`).join("\n");
}

const count = (value) => value?.toLocaleString("en") ?? "–";
const apart = (a, b, quantity) => a != null && b != null && Math.abs(a - b) > (quantity === "parameters" ? 0 : data.slack);

function changeCell(before, after, quantity) {
  const amount = (quantity === "parameters" ? count : size)(Math.abs(after - before));
  const text = before == null || after == null ? "–" : before === after ? "0" : `${after > before ? "+" : "−"}${amount}`;
  return h(`td.num.${apart(before, after, quantity) ? "strong" : "dim"}`, {}, text);
}

/** Cells for how each side moved since the baseline. */
const movement = ([twin, real, oldTwin, oldReal], quantity) =>
  [changeCell(oldTwin, twin, quantity), changeCell(oldReal, real, quantity)];

function stages(each) {
  const { evidence } = each.setup, since = each.ranks.some((rank) => headlineOf(rank)[1].length > 2);
  const rows = each.ranks.flatMap((rank) => Object.entries(rank.totals).map(([quantity, values], index) => {
    const fails = each.failed.some(([type, name]) => !type && name === quantity) && apart(values[0], values[1], quantity);
    return h("tr", {}, h("td.strong.nowrap", {}, !index && stageName(rank)), h("td.nowrap", {}, quantityName(quantity)),
      h("td.num", {}, size(values[0])), h("td.num", {}, size(values[1])),
      h(`td.num.${fails ? "off" : ""}`, {}, percent(errorOf(values[0], values[1]))), since && movement(values, quantity));
  }));
  const headings = ["", "Figure", "Twin>", `${capital(evidence)}>`, "Error>", ...(since ? movementHeadings(evidence) : [])];
  return h("div.scroll", {}, table("table.tree.stages", headings, rows));
}

const capital = (word) => word[0].toUpperCase() + word.slice(1);
const movementHeadings = (evidence) => ["Twin moved>", `${capital(evidence)} moved>`];
const stageName = (rank) => (rank.stage == null ? `Rank ${rank.rank}` : `Stage ${rank.stage}, rank ${rank.rank}`);

function peakParts(each) {
  const total = (parts) => Object.values(parts).reduce((a, b) => a + b, 0);
  const all = each.ranks.flatMap((rank) => rank.parts).filter(Boolean);
  if (!all.length) return null;
  const widest = total(largest(all, total));
  const colour = (name) => `background: ${PART_COLOURS[PARTS.indexOf(name) % PART_COLOURS.length]}`;
  const segment = (name, bytes) => h("span", { style: `${colour(name)}; width: ${(100 * bytes) / widest}%`, title: `${name}: ${size(bytes)}` },
    bytes / widest > 0.13 && size(bytes));
  const bars = each.ranks.map((rank) => rank.parts.map((parts, side) => {
    const place = rank.places[side], first = side ? "" : "first";
    return parts && [
      h(`span.strong.${first}`, {}, !side && stageName(rank)), h(`span.dim.${first}`, {}, side ? each.setup.evidence : "twin"),
      h(`div.bar.${first}`, {}, PARTS.filter((name) => parts[name]).map((name) => segment(name, parts[name]))),
      h(`span.dim.${first}`, { title: place?.module ?? "" }, size(total(parts)), place && ` in ${place.phase}`),
    ];
  }));
  const used = PARTS.filter((name) => all.some((parts) => parts[name]));
  return [h("h4", {}, "What the peak is made of"), h("div.bars", {}, bars), legend(used.map((name) => [colour(name), name]))];
}

/** A tree row's figure: the twin's, the measured one, and the same two in the baseline. */
const sidesOf = (row, quantity) => row[3 + TREE_QUANTITIES.indexOf(quantity)];

/** Whether the two sides disagree on a module, or either moved since the baseline. */
function differs(row, quantity) {
  const [twin, real, oldTwin, oldReal] = sidesOf(row, quantity);
  return apart(twin, real, quantity) || apart(twin, oldTwin, quantity) || apart(real, oldReal, quantity);
}

/** The first levels start open, and so does the way to every module that differs. */
function moduleTree(tree, quantity, evidence) {
  const [, measured, since] = tree[0][3].map((value) => value != null);
  const marked = (row) => differs(row, quantity) || (measured && (row[3][0] == null) !== (row[3][1] == null));
  const below = (index) => {
    const end = tree.findIndex((row, at) => at > index && row[0] <= tree[index][0]);
    return tree.slice(index + 1, end < 0 ? undefined : end);
  };
  const open = tree.map((row, index) => row[0] < 5 || below(index).some(marked));
  const holder = h("div.scroll"), amount = quantity === "parameters" ? count : size;
  const draw = () => {
    let closedAt = Infinity;
    const rows = tree.map((row, index) => {
      const [depth, name, type] = row, sides = sidesOf(row, quantity);
      if (depth > closedAt) return null;
      closedAt = open[index] ? Infinity : depth;
      const onclick = () => { open[index] = !open[index]; draw(); };
      const label = tree[index + 1]?.[0] > depth ? h("button.link", { "aria-expanded": open[index], onclick }, name) : name;
      return h(`tr.${marked(row) ? "differs" : ""}`, {},
        h("td", { style: `padding-left: ${20 + 12 * depth}px` }, label, " ", h("span.dim", {}, type)),
        h("td.num", {}, amount(sides[0])), h("td.num", {}, amount(sides[1])), changeCell(sides[1], sides[0], quantity),
        since && movement(sides, quantity));
    });
    const headings = ["Module", "Twin>", `${capital(evidence)}>`, "Off by>", ...(since ? movementHeadings(evidence) : [])];
    fill(holder, table("table.tree.modules", headings, rows));
  };
  draw();
  return holder;
}
