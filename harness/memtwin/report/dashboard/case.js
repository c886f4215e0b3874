// One case in full: why it may be off, its stages, what its peak is made of, and its modules.

const PARTS = ["weights", "gradients", "optimizer", "activations", "workspace"];
const stageName = (rank) => (rank.stage == null ? `Rank ${rank.rank}` : `Stage ${rank.stage}, rank ${rank.rank}`);

function caseView() {
  const each = casesById.get(route.id);
  if (!each) {
    return card("No such case", "", null, h("p", {}, `The newest runs have no case ${route.id ?? ""}. `, link(to("cases"), "Show all cases")));
  }
  const source = sources.get(each.source), ranks = each.ranks ?? [], headline = each.checks[each.headline];
  const tile = (figure, words) => h("div.tile", {}, h("b", {}, figure), words);
  const facts = [["Evidence", `${source.title}: ${source.about}`], ["Run", `${when(each.time)} UTC`],
    ["Job", [each.model, each.gpu, each.parallel].filter(Boolean).join(" · ")], ["Versions", versionsText(each.versions ?? {})], ["Source", each.credit]];
  const tiles = headline && h("div.tiles", {}, tile(size(headline.estimated), `estimated ${quantityName(headline.quantity)}`),
    tile(size(headline.measured), "measured"), tile(errorText(headline), `error; tolerance ${limit(headline.tolerance)}`));
  const [failure] = each.findings.filter((finding) => finding.since);
  return [
    card([each.name, " ", statusTag(each), misfitTag(each)], "", tiles,
      h("dl.facts", {}, facts.filter(([, words]) => words).map(([term, words]) => [h("dt", {}, term), h("dd", {}, words)])),
      failure && h("p.since", {}, findingTag(failure), " ", sinceText(failure.since, failure.kind)),
      each.unmodelled?.length > 0 && h("p.note.warn", {}, "The estimator does not model these, and they may explain an error: ",
        each.unmodelled.map((flag) => [h("code", {}, flag), " "])),
      each.warnings?.map((warning) => h("p.note.warn", {}, warning))),
    each.findings.length > 0 && card("What the gate found", "", link(address({ view: "changes", evidence: each.source, search: each.name }), "Changes in earlier runs"),
      table("findings", ["Finding", "Figure", "Detail"], each.findings.map((finding) => {
        const figure = finding.quantity && figureName(finding.type, finding.quantity);
        return h("tr", {}, td(findingTag(finding)), h("td.strong", {}, finding.type ? link(toFinding(finding), figure) : figure),
          h("td.dim", {}, finding.detail));
      }))),
    ranks.length > 0 && card("Stages", "", null, stagesTable(each), peakParts(ranks)),
    ranks.some((rank) => rank.tree.length) && modulesCard(each),
    each.job && h("details.card", {}, h("summary", {}, "The job's flags"), h("pre", {}, flagsOf(each.job))),
  ];
}

const apart = (a, b, quantity) => a != null && b != null && Math.abs(a - b) > (quantity.endsWith("_bytes") ? data.limits.slack : 0);

function changeCell(before, after, quantity) {
  if (before == null || after == null || before === after) return h("td.dim.unchanged", {}, before === after && before != null ? "0" : "–");
  return h(`td.${apart(before, after, quantity) ? "strong" : "dim"}`, {}, `${after > before ? "+" : "−"}${amount(Math.abs(after - before), quantity)}`);
}

const CHANGE_HEADINGS = ["Estimated, since baseline>", "Measured, since baseline>"];
const changeCells = ([estimated, measured], before, quantity) =>
  [changeCell(before?.[0], estimated, quantity), changeCell(before?.[1], measured, quantity)];

function stagesTable(each) {
  const totals = each.checks.filter((check) => !check.type), order = [...RANK_QUANTITIES, "parameters"];
  const changed = totals.some(({ before, estimated, measured }) => before && (before[0] !== estimated || before[1] !== measured));
  const rows = each.ranks.flatMap((rank) => totals.filter((check) => check.rank === rank.rank)
    .sort((a, b) => order.indexOf(a.quantity) - order.indexOf(b.quantity))
    .map((check) => h("tr", {}, td(h("b", {}, stageName(rank)), ` ${quantityName(check.quantity)}`),
      td(amount(check.estimated, check.quantity)), td(amount(check.measured, check.quantity)), td(errorText(check)),
      changed && changeCells([check.estimated, check.measured], check.before, check.quantity), h("td.dim", {}, check.problem ?? outcomeText(check)))));
  return table("stages", ["Figure", "Estimated>", "Measured>", "Error>", ...(changed ? CHANGE_HEADINGS : []), "Result"], rows);
}

function peakParts(ranks) {
  const total = (parts) => Object.values(parts).reduce((a, b) => a + b, 0);
  const all = ranks.flatMap((rank) => rank.parts).filter(Boolean);
  if (!all.length) return null;
  const widest = Math.max(...all.map(total));
  const names = unique([...PARTS, ...all.flatMap(Object.keys)]).filter((name) => all.some((parts) => parts[name]));
  const paint = (name) => `background: var(--${PARTS.includes(name) ? name : "other"})`;
  const rows = ranks.flatMap((rank) => rank.parts.map((parts, side) => parts && h("tr", {},
    td(h("b", {}, stageName(rank)), side ? " measured" : " estimated", rank.phases[side] && h("span.dim", {}, `, in ${rank.phases[side]}`),
      !side && rank.inFlight > 0 && h("span.dim", {}, `, holding ${+rank.inFlight.toFixed(2)} micro-batch${rank.inFlight === 1 ? "" : "es"}`),
      h("div.bar", {}, names.map((name) => h("span", { style: `${paint(name)}; width: ${(100 * (parts[name] ?? 0)) / widest}%` })))),
    names.map((name) => td(size(parts[name] ?? 0))))).filter(Boolean));
  return [h("h3.part", {}, "What the peak is made of"), legend(names.map((name) => [{ style: paint(name) }, name])),
    table("parts", ["Peak", ...names.map((name) => `${capital(name)}>`)], rows)];
}
