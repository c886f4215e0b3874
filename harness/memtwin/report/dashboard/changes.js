// Each run that differs from the run before it.

const casesByName = Map.groupBy(data.cases, (each) => `${each.source}\n${each.name}`);
for (const run of data.runs) {
  for (const finding of run.findings) {
    const namesakes = casesByName.get(`${run.source}\n${finding.name}`);
    Object.assign(finding, { source: run.source, case: namesakes?.find((each) => each.gpu === finding.gpu)?.id });
  }
}

function changesView() {
  const narrowed = route.search || route.gpu || route.model;
  const concerned = new Set(shownCases().map((each) => each.source));
  const entries = data.runs.map((run) => ({ run, findings: run.findings.filter((finding) => matches(finding)) }))
    .filter(({ run, findings }) => findings.length || (concerned.has(run.source) && Object.keys(run.changes).length));
  const entry = ({ run, findings }, index) => {
    const tally = [...Map.groupBy(findings, (finding) => finding.label).values()].map((group) => {
      const cases = unique(group.map((finding) => finding.name)).length;
      const what = group[0].kind === "drift" ? `on ${listed(unique(group.map((finding) => finding.gpu)))}` : plural(cases, "case");
      return h("span.nowrap", {}, findingTag(group[0]), ` ${what}`);
    });
    const content = () => [findingsTable(findings, toFinding), run.abridged && h("p.sub", {}, "Of a run this old, the page keeps each case's gravest finding.")];
    // A year has too many findings to draw them all at once.
    const open = route.run ? route.run === String(run.time) : !index && narrowed;
    const href = here({ run: open ? "none" : run.time });
    return h("div.change", {},
      h("div", {}, h("b", {}, when(run.time)), h("span.sub", {}, [sourceTitle(run.source), run.commit].filter(Boolean).join(" · "))),
      h("div", {}, h("p", {}, versionTags(run.changes)), h("p.tally", {}, tally, findings.length
        ? h(`a.${open && route.run ? "target" : ""}`, { href, "data-key": `run ${run.time}`, "aria-expanded": Boolean(open) }, `${open ? "Hide" : "Show"} ${plural(findings.length, "finding")}`)
        : h("span.dim", {}, "No figure changed."))),
      open && findings.length > 0 && h("div.whole", {}, content()));
  };
  return card("Changes", "Each run in which a version or a figure differs from the run before, newest first.",
    null, entries.length ? entries.map(entry)
      : narrowed || route.evidence ? empty("change") : h("p.empty", {}, "No run differs from the one before it."));
}
