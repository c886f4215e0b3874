// The first screen: whether the estimator is right, how far off it is, what fails since when, and what was not checked.

const UNCHECKED = ["error", "missing", "skipped", "not run", "refused"];
const toCases = (state) => address({ view: "cases", ...state });
const typicalText = (error) => (!error ? "0%" : error < 1e-5 ? "<0.001%" : percent(error).slice(1));

function overview() {
  const failures = data.findings.filter((finding) => finding.fails);
  const real = data.sources.some((source) => source.real);
  return [
    verdictCard(),
    failures.length > 0 && card("What fails, and since when", "", null, failureGroups(failures)),
    h("div.sources", {}, !real && noGpuCard(), data.sources.map(sourceCard)),
    uncheckedCard(),
  ];
}

function verdictCard() {
  const { state, tone, headline, real } = data.verdict, newest = Math.max(...data.sources.map((source) => source.time));
  const days = Math.floor((Date.now() / 1000 - newest) / 86400);
  const line = (term, ...words) => [h("dt", {}, term), h("dd", {}, words)];
  const gaps = UNCHECKED.map((status) => [status, shownCases({ status }).length]).filter(([, cases]) => cases);
  const older = data.sources.filter((source) => data.findings.some((each) => each.source === source.id && each.fails && !each.gated));
  return h(`section.card.verdict.${tone}`, { id: "verdict" },
    h("p.status", {}, tag(state === "gate passed" ? "good" : tone, capital(state)), ` Newest run: ${when(newest)} UTC `,
      days > 1 && tag("warn", `${plural(days, "day")} old`), older.map((source) => [" ", tag("warn", `${source.title}: an older run still fails`)])),
    h("h1", { tabindex: -1 }, headline),
    h("dl.answers", {},
      line("On real GPUs", real ? accuracyText(real) : "Never checked. Nothing on this page was measured on a GPU."),
      data.sources.filter((source) => !source.real && source.accuracy)
        .map((source) => line(source.evidence === "trace" ? "On the trace" : "On a CPU", accuracyText(source.accuracy),
          source.evidence === "trace" && " The trace runs real Megatron without a GPU.")),
      line("Not checked", gaps.map(([status, cases]) => [link(toCases({ status }), `${plural(cases, "case")} ${STATUSES[status][1]}`), ". "]),
        !gaps.length && "No case was skipped. ", unique(blindSpots().map(({ brief }) => brief)).filter(Boolean).join(" "))),
    h("p.sub", {}, "The estimator, or twin, predicts a GPU's peak allocated memory. Error is estimated ÷ measured − 1: ",
      "below zero, the job needs more than estimated. Typical means the median."),
    data.damaged.map((warning) => h("p.note.warn", {}, warning)));
}

const toleranceText = ({ tolerances }) => unique(tolerances).map(limit).join(" to ");

function accuracyText(accuracy) {
  const worst = casesById.get(accuracy.worst);
  return ["The peak", accuracy.resident && " (or the resident memory, where no peak was measured)", " is typically ", h("b", {}, typicalText(accuracy.typical)), " off and at worst ",
    h("a", { href: to("case", { id: worst.id }), title: worst.name }, h("b", {}, percent(worst.error))),
    `, over ${plural(accuracy.cases, "case")}. The tolerance is ${toleranceText(accuracy)}.`];
}

function sinceText({ time, commit, runs, before, was, side, changes, versions }, kind) {
  const lasting = runs > 1 ? ` (${runs} runs in a row)` : "";
  if (!before) return [`First seen ${when(time)}${lasting}, with no earlier run to compare it with. `, versionsText(versions) && `Versions: ${versionsText(versions)}.`];
  const last = was === "pass" ? `last passed ${when(before)}` : was ? `last seen ${when(before)} (${was})` : `the run before was at ${when(before)}`;
  const start = ["Since ", h("b", {}, when(time)), commit && ` at commit ${commit}`, `${lasting}; ${last}. `];
  if (kind === "missing") return [start, "The run lacks them, so they were not checked."];
  return [start, SIDES[side] && [h("b", {}, SIDES[side]), " "],
    Object.keys(changes).length ? ["Versions that changed then: ", versionTags(changes)] : `No version changed then (${versionsText(versions)}).`];
}

/** A line for the failures that are of one kind and began together. It opens to all of them. */
function failureGroups(failures) {
  const together = ({ source, kind, since }) => [source, kind, since?.before && since.time, since?.side, since?.was].join("\n");
  return [...Map.groupBy(failures, together).values()].map((group) => {
    // Each import is gated by itself, so their findings come unsorted.
    if (group[0].source === "imported") group.sort((a, b) => Math.abs(checkOf(b)?.error ?? 0) - Math.abs(checkOf(a)?.error ?? 0));
    const [first] = group, names = unique(group.map((finding) => finding.name)), gpus = unique(group.map((each) => each.gpu).filter(Boolean));
    const what = first.kind === "drift" ? plural(group.length, "factor") : first.case ? plural(names.length, "case") : listed(names);
    const oldest = group.reduce((a, b) => (b.since?.time < a.since?.time ? b : a)).since;
    const worst = first.kind === "drift" ? gpus.map((gpu) => group.find((each) => each.gpu === gpu)) : [first];
    const example = (finding) => {
      const subject = finding.kind === "drift" ? `on ${finding.gpu}` : `in ${finding.name}`, href = toFinding(finding);
      const words = finding.quantity ? `${capital(figureName(finding.type, finding.quantity))} ${subject}` : finding.name;
      return h("p.dim", {}, href && [link(href, words), ": "], finding.detail);
    };
    return h("div.failure", {},
      h("h3", {}, findingTag(first), ` ${what} `, h("span.dim", {}, [sourceTitle(first.source), gpus.sort().join(", ")].filter(Boolean).join(" · "))),
      oldest && h("p", {}, sinceText(oldest, first.kind)),
      worst.map(example),
      group.length > worst.length && h("details", {}, h("summary", {}, `All ${count(group.length)} findings`), findingsTable(group, toFinding)));
  });
}

function sourceCard(source) {
  const cases = shownCases({ evidence: source.id }), { accuracy } = source;
  const failures = data.findings.filter((finding) => finding.source === source.id && finding.fails);
  const misfits = cases.filter(SUBSETS.misfits.has).length;
  const state = !failures.length ? ["good", "passed"]
    : failures.every((finding) => finding.kind === "missing") ? ["warn", "incomplete"] : ["bad", "failed"];
  const counts = Object.entries(STATUSES).map(([status, [tone, words]]) =>
    ({ status, tone, words, cases: cases.filter((each) => each.status === status).length })).filter((each) => each.cases).reverse();
  const tile = (figure, words) => h("div.tile", {}, h("b", {}, figure), words), worst = accuracy && casesById.get(accuracy.worst);
  return h("section.card.source", {},
    h("h2", {}, link(toCases({ evidence: source.id }), source.title), tag(...state)),
    h("p.sub", {}, `${capital(source.about)}.`),
    accuracy && h("div.tiles", {}, tile(typicalText(accuracy.typical), "typical error"),
      tile(link(to("case", { id: worst.id }), percent(worst.error)), "worst error"), tile(h("small", {}, toleranceText(accuracy)), "tolerance")),
    h("div.bar", {}, counts.map(({ tone, cases }) => h(`span.share.${tone}`, { style: `flex: ${cases} 0 4px` }))),
    legend(counts.map(({ status, tone, words, cases }) =>
      [{ class: `share ${tone}` }, link(toCases({ evidence: source.id, status }), `${count(cases)} ${words}`)])),
    misfits > 0 && h("p.note.warn", {}, link(toCases({ evidence: source.id, only: "misfits" }), plural(misfits, "case")), " would not fit on the GPU."),
    h("dl.facts", {}, [["Run", source.run], ["Baseline", source.baseline], ["Versions", versionsText(source.versions)]]
      .filter(([term, words]) => words && (source.id !== "imported" || term === "Run"))
      .map(([term, words]) => [h("dt", {}, source.id === "imported" ? "Newest" : term), h("dd", {}, words)])),
    failures.some((finding) => !finding.gated) && h("p.sub", {}, "A plain ", h("code", {}, "memtwin gate"), " does not judge this run."));
}

function noGpuCard() {
  return h("section.card.source", {}, h("h2", {}, "Real GPUs", tag("warn", "never checked")),
    h("p", {}, h("code", {}, "memtwin validate --probe recorded"), " checks the estimator against runs recorded on real GPUs, in seconds. ",
      h("code", {}, "--probe cuda"), " measures your own GPUs."));
}

/** What none of the newest runs can tell. */
function blindSpots() {
  const onGpus = data.cases.filter((each) => each.real && each.checks.length);
  const unseen = data.gpus.filter((gpu) => !onGpus.some((each) => each.gpu === gpu));
  const unmodelled = data.cases.filter(SUBSETS.unmodelled.has);
  const unjudged = Map.groupBy(data.sources, (source) => listed(unique(shownCases({ evidence: source.id })
    .flatMap((each) => each.checks).filter((check) => check.tolerance == null).map((check) => quantityName(check.quantity)))));
  return [
    onGpus.length > 0 && !onGpus.some((each) => each.checks.some((check) => check.type)) && {
      brief: "No single module was ever measured on a GPU.",
      words: ["Single modules on a GPU. Recorded runs have only each rank's totals; ", h("code", {}, "memtwin validate --probe cuda"), " measures modules."],
    },
    onGpus.length > 0 && unseen.length > 0 && { words: `Real GPUs of these kinds: ${listed(unseen)}.` },
    ...[...unjudged].map(([names, group]) => names && {
      brief: "Some figures have no tolerance.",
      words: `Figures that are shown without a tolerance: ${names} (${group.map((source) => source.title).join("; ")}).`,
    }),
    unmodelled.length > 0 && { words: [link(toCases({ only: "unmodelled" }), plural(unmodelled.length, "case")), " with flags that the estimator does not model."] },
    { words: "Memory outside PyTorch's allocated bytes, such as fragmentation, NCCL's buffers and the CUDA context." },
  ].filter(Boolean);
}

function uncheckedCard() {
  const left = data.findings.filter((finding) => finding.case && UNCHECKED.includes(finding.kind));
  const reasons = [...Map.groupBy(left, ({ source, kind, detail }) => [source, kind, detail].join("\n")).values()].map((group) => {
    const [{ source, kind, label, detail }] = group;
    return [link(toCases({ evidence: source, status: kind }), `${plural(group.length, "case")} ${label}`), ` (${sourceTitle(source)}): ${detail}`];
  });
  return card("Skipped, or never checked", "", null,
    h("ul", { id: "unchecked" }, [...reasons, ...blindSpots().map(({ words }) => words)].map((words) => h("li", {}, words))));
}
