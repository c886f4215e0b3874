// The list of cases, worst first. From a cell of the map, it shows that cell's figure in place of the peak.

const SUBSETS = {
  unmodelled: { words: "with unmodelled flags", has: (each) => each.unmodelled?.length > 0 },
  misfits: { words: "too large for the GPU", has: (each) => each.lacking > 0 },
};
const misfitTag = (each) => each.lacking > 0 && [" ", tag("warn", "does not fit")];

/** What the figures of a row leave unsaid. */
function remarkOn(each, check) {
  const [finding] = each.findings;
  if (!check) return finding?.detail;
  if (route.quantity) return check.module && `most in ${check.module}`;
  if (finding?.fails && finding.quantity && checkOf(finding) !== check) return `${finding.label}: ${figureName(finding.type, finding.quantity)}`;
  return check.quantity !== "peak_bytes" && `the figures are of ${quantityName(check.quantity)}`;
}

function casesView() {
  const { parallel, type = "", quantity } = route, subset = SUBSETS[route.only];
  const figureOf = (each) => (quantity
    ? each.checks.filter((check) => check.type === type && check.quantity === quantity).sort(worstFirst)[0]
    : each.checks[each.headline]);
  const gravity = ({ each }) => Object.keys(STATUSES).indexOf(each.status);
  const entries = shownCases().filter((each) => (!parallel || each.parallel === parallel) && (subset?.has?.(each) ?? true))
    .map((each) => ({ each, check: figureOf(each) })).filter(({ check }) => check || !quantity)
    .sort(quantity ? (a, b) => worstFirst(a.check, b.check)
      : (a, b) => gravity(a) - gravity(b) || Math.abs(b.each.error ?? 0) - Math.abs(a.each.error ?? 0));
  const rows = entries.map(({ each, check }) => {
    return h("tr", {},
      td(h("a.name", { href: quantity ? toCheck(check) : to("case", { id: each.id }) }, each.name),
        h("span.sub", {}, [sourceTitle(each.source), each.gpu, each.parallel, remarkOn(each, check)].filter(Boolean).join(" · "))),
      td(check && amount(check.estimated, check.quantity)), td(check && amount(check.measured, check.quantity)),
      td(check && errorText(check)), td(check && (check.tolerance == null ? "none" : limit(check.tolerance))), td(statusTag(each), misfitTag(each)));
  });
  const figure = quantity ? figureName(type, quantity) : "peak";
  const scope = [quantity && figure, parallel && `under ${parallel}`, subset?.words].filter(Boolean).join(" ");
  return card([plural(rows.length, "case"), scope && `: ${scope}`],
    `From the newest run of each series, worst first. The figures are the ${figure} on each case's worst rank.`,
    scope && link(to("cases"), "Show all cases"),
    rows.length ? table("cases", ["Case", "Estimated>", "Measured>", "Error>", "Tolerance>", "Result of the case"], rows) : empty("case"));
}
