// The list of cases, and one case in full: its stages, what its peak is made of, and its module tree.

const opened = { case: null, rank: null };
const PART_COLOURS = ["#2f4b7c", "#4f7fc9", "#1f9484", "#dd7a1f", "#8590a3", "#a23b7c", "#6b8e23", "#7a3ec8"];
const PARTS = unique(["weights", "gradients", "optimizer", "activations", "workspace",
  ...data.cases.flatMap((each) => each.ranks.flatMap((rank) => rank.parts.flatMap((parts) => Object.keys(parts ?? {}))))]);

/** A rank's peak, or else the nearest figure that was measured: [quantity, [twin, measured, and the baseline's two]]. */
const headlineOf = (rank) => Object.entries(rank.totals)[0] ?? ["peak_bytes", []];

function worstError(each) {
  const errors = each.ranks.map((rank) => headlineOf(rank)[1]).filter((pair) => pair.length).map(([a, b]) => errorOf(a, b));
  return errors.length ? largest(errors, Math.abs) : NaN;
}

function statusTag(each) {
  if (each.status !== "pass") return h("span.tag.bad", {}, each.status === "fail" ? "past tolerance" : "not compared");
  return each.regressed ? h("span.tag.bad", {}, "regressed") : h("span.tag.good", {}, "pass");
}

function openCase(each, rank = null) {
  if (!shownCases().includes(each)) clearFilters();
  Object.assign(opened, { case: each, rank });
  drawCases();
  const list = byId("case-list");
  list.scrollTop = list.querySelector("[aria-selected=true]").offsetTop - 100;
  byId("cases").scrollIntoView();
}

function drawCases() {
  const gravity = (each) => 4 * each.regressed + 2 * (each.status !== "pass") + Boolean(each.side);
  const cases = shownCases().sort((a, b) => gravity(b) - gravity(a) || Math.abs(worstError(b)) - Math.abs(worstError(a)));
  const current = cases.includes(opened.case) ? opened.case : cases[0];
  const choose = (each) => () => { Object.assign(opened, { case: each, rank: null }); drawCases(); };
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
  const rank = (each === opened.case && each.ranks.find((one) => one.rank === opened.rank))
    || each.ranks.find((one) => one.tree.some(differs)) || each.ranks[0];
  const choose = (number) => { Object.assign(opened, { case: each, rank: number }); drawCases(); };
  const findings = each.findings.map((finding) => h("tr", {}, h("td", {}, findingTag(finding)),
    h("td.strong", {}, finding.name), h("td", {}, sideTag(finding.side)), h("td.dim", {}, finding.detail)));
  const listed = (rows) => h("div.scroll", {}, h("table.findings", {}, h("tbody", {}, rows)));
  return [
    h("h3", {}, each.name, " ", statusTag(each)),
    h("p.dim", {}, badge(evidence), ` ${data.evidence[evidence] ?? ""}`),
    h("p.sub", {}, [when(each.time), gpu, each.parallel, ...versions].filter(Boolean).join(" · ")),
    findings.length > 0 && listed(findings.slice(0, 4)),
    findings.length > 4 && h("details.more", {}, h("summary", {}, `${findings.length - 4 + each.more} more`), listed(findings.slice(4))),
    rank && [h("h4", {}, "Stages"), stages(each), peakParts(each)],
    rank?.tree.length > 0 && [
      h("h4", {}, "Modules ", h("span.dim", {}, "Kept is what one forward pass leaves alive. Children are included.")),
      h("div.switch", {}, each.ranks.length > 1 && buttons(each.ranks.map((one) => [one.rank, `rank ${one.rank}`]), rank.rank, choose)),
      moduleTree(rank.tree, evidence),
    ],
    each.job && h("details.more", {}, h("summary", {}, "The job"), h("pre", {}, jobText(each.job))),
  ];
}

function jobText(job, indent = "") {
  const nested = (value) => value && typeof value === "object" && !Array.isArray(value);
  return Object.entries(job).map(([key, value]) =>
    `${indent}${key}:${nested(value) ? `\n${jobText(value, `${indent}  `)}` : ` ${[value].flat().join(" ")}`}`).join("\n");
}

function change(before, after) {
  if (before == null || after == null) return "–";
  return before === after ? "0" : `${after > before ? "+" : "−"}${size(Math.abs(after - before))}`;
}

/** Cells for how each side moved since the baseline. */
function movement([twin, real, oldTwin, oldReal]) {
  const cell = (before, after) => h(`td.num.${before != null && Math.abs(after - before) > data.slack ? "off" : "dim"}`, {}, change(before, after));
  return [cell(oldReal, real), cell(oldTwin, twin)];
}

function stages(each) {
  const { evidence } = each.setup, since = each.ranks.some((rank) => headlineOf(rank)[1].length > 2);
  const rows = each.ranks.flatMap((rank) => Object.entries(rank.totals).map(([quantity, values], index) => {
    const fails = each.failed.some(([type, name]) => !type && name === quantity) && Math.abs(values[0] - values[1]) > data.slack;
    return h("tr", {}, h("td.strong.nowrap", {}, !index && stageName(rank)), h("td.nowrap", {}, quantityName(quantity)),
      h("td.num", {}, size(values[0])), h("td.num", {}, size(values[1])),
      h(`td.num.${fails ? "off" : ""}`, {}, percent(errorOf(values[0], values[1]))), since && movement(values));
  }));
  const headings = ["", "Figure", "Twin>", `${capital(evidence)}>`, "Error>", ...(since ? movementHeadings(evidence) : [])];
  return h("div.scroll", {}, table("table.tree.stages", headings, rows));
}

const capital = (word) => word[0].toUpperCase() + word.slice(1);
const movementHeadings = (evidence) => [`${capital(evidence)} moved>`, "Twin moved>"];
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

/** Whether the two sides disagree on a module, or either moved since the baseline. */
function differs([, , , parameters, [twin, real, oldTwin, oldReal]]) {
  const apart = (a, b) => a != null && b != null && Math.abs(a - b) > data.slack;
  return apart(twin, real) || apart(twin, oldTwin) || apart(real, oldReal) || (parameters[1] != null && parameters[0] !== parameters[1]);
}

/** The first levels start open, and so does the way to every module that differs. */
function moduleTree(tree, evidence) {
  const since = tree[0][4][2] != null, measured = tree[0][4][1] != null;
  const marked = (row) => differs(row) || (measured && (row[4][0] == null) !== (row[4][1] == null));
  const below = (index) => {
    const end = tree.findIndex((row, at) => at > index && row[0] <= tree[index][0]);
    return tree.slice(index + 1, end < 0 ? undefined : end);
  };
  const open = tree.map((row, index) => row[0] < 4 || below(index).some(marked));
  const holder = h("div.scroll");
  const draw = () => {
    let closedAt = Infinity;
    const rows = tree.map((row, index) => {
      const [depth, name, type, parameters, kept, peak] = row;
      if (depth > closedAt) return null;
      closedAt = open[index] ? Infinity : depth;
      const onclick = () => { open[index] = !open[index]; draw(); };
      const label = tree[index + 1]?.[0] > depth ? h("button.link", { "aria-expanded": open[index], onclick }, name) : name;
      const title = `parameters: twin ${parameters[0] ?? "–"}, ${evidence} ${parameters[1] ?? "–"}`;
      return h(`tr.${marked(row) ? "differs" : ""}`, { title },
        h("td", { style: `padding-left: ${20 + 12 * depth}px` }, label, " ", h("span.dim", {}, type),
          measured && parameters[0] !== parameters[1] && [" ", h("span.tag.bad", {}, "parameters differ")]),
        h("td.num", {}, size(kept[0])), h("td.num", {}, size(kept[1])),
        h(`td.num.${Math.abs(kept[0] - kept[1]) > data.slack && measured ? "off" : "dim"}`, {}, change(kept[1], kept[0])),
        since && movement(kept), h("td.num.dim", {}, `${size(peak[0])} / ${size(peak[1])}`));
    });
    const headings = ["Module", "Twin kept>", `${capital(evidence)} kept>`, "Off by>",
      ...(since ? movementHeadings(evidence) : []), "Forward peaks>"];
    fill(holder, table("table.tree.modules", headings, rows));
  };
  draw();
  return holder;
}
