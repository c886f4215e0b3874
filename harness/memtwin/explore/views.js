// Each view turns an answer of the server into elements. Text is only ever appended, and never parsed as HTML.

export const TONES = { fits: "good", tight: "warn", unsure: "warn", "does not fit": "bad" };
const GIB = 2 ** 30;
const SVG_TAGS = ["svg", "polygon", "line", "text", "circle"];

export const gib = (bytes) => (bytes / GIB).toFixed(2);
export const capital = (text) => text[0].toUpperCase() + text.slice(1);

export function element(tag, { style, ...attributes } = {}, ...children) {
  const made = document.createElementNS(`http://www.w3.org/${SVG_TAGS.includes(tag) ? "2000/svg" : "1999/xhtml"}`, tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  Object.assign(made.style, style);
  made.append(...children.flat());
  return made;
}

const paragraphs = (texts, kind = "") => texts.map((text) => element("p", { class: kind }, text));
const tag = (verdict) => element("span", { class: `tag ${TONES[verdict]}` }, verdict);
const legend = (names) =>
  element("div", { class: "legend" }, Object.entries(names).map(([kind, name]) => element("span", {}, element("i", { class: kind }), name)));

/** Each row maps the same headings to its cells. Those that are not `left` hold figures. */
function table(rows, left, kind) {
  const align = (name) => (left.includes(name) ? "" : "num");
  const cell = ([name, content], index) => element("td", { class: align(name), ...(index && { "data-label": name }) }, content);
  return element("table", { class: kind },
    element("thead", {}, element("tr", {}, Object.keys(rows[0]).map((name) => element("th", { class: align(name), scope: "col" }, name)))),
    element("tbody", {}, rows.map((row) => element("tr", {}, Object.entries(row).map(cell)))));
}

export function figures(answer) {
  const tile = (value, label) => element("div", { class: "tile" }, element("b", {}, value, element("small", {}, " GiB")), label);
  const [least, most] = answer.headroom;
  const warnings = element("details", {}, element("summary", {}, `Assumptions and warnings (${answer.warnings.length})`), paragraphs(answer.warnings, "note warn"));
  return [
    element("div", { class: "tiles" },
      tile(gib(answer.peak), "allocated at the peak"),
      most < 0 ? tile(`${gib(-most)} to ${gib(-least)}`, "too little") : tile(`${gib(least)} to ${gib(most)}`, "headroom"),
      tile(gib(answer.capacity), "capacity")),
    element("p", { class: "dim" }, [...answer.about, ...answer.notes].join(" ")),
    ...(answer.warnings.length ? [warnings] : []),
  ];
}

export function stages(answer, link) {
  const widest = Math.max(answer.capacity, ...answer.stages.map((stage) => stage.needed[1]));
  const share = (bytes) => `${(100 * bytes) / widest}%`;
  const rows = answer.stages.map(({ parts, peak, needed: [least, most] }, number) => {
    const pieces = Object.entries({ ...parts, certain: least - peak, possible: most - least }).map(([name, bytes]) => {
      const label = name in parts && bytes > widest / 11 ? (bytes / GIB).toFixed(0) : "";
      return element("span", { class: name, title: `${name in parts ? name : "on top"}: ${gib(bytes)} GiB`, style: { width: share(bytes) } }, label);
    });
    const words = Object.entries(parts).map(([name, bytes]) => `${name} ${gib(bytes)}`).join(", ");
    const label = `Stage ${number}: ${gib(peak)} GiB allocated (${words}), and ${gib(least)} to ${gib(most)} needed`;
    return element("a", { class: "stage", id: `stage-${number}`, href: link(number), "aria-current": number === answer.stage, "aria-label": label },
      `Stage ${number}`,
      element("div", { class: "bar" }, pieces, element("b", { style: { left: share(answer.capacity) } })),
      element("span", { class: least > answer.capacity ? "num off" : "num" }, `${gib(peak)} GiB`));
  });
  const parts = Object.fromEntries(Object.keys(answer.stages[0].parts).map((name) => [name, name]));
  return [...rows, legend({ ...parts, certain: "cache, CUDA and NCCL at the least", possible: "at the most", capacity: "capacity" })];
}

export function course(answer, width) {
  const height = 210, left = 34, top = 22, bottom = height - 6;
  const stage = answer.stages[answer.stage], highest = Math.max(...answer.course.map(([, , peak]) => peak));
  const most = Math.max(highest, answer.capacity), y = (bytes) => bottom - ((bottom - top) * bytes) / most;
  // A backward pass takes twice as long as a forward pass. Each peaks near the end at which it holds most.
  const lengths = { forward: 1, backward: 2, optimizer: Math.max(1, answer.course.length / 16) };
  const places = { forward: 0.9, backward: 0.1, optimizer: 0.5 };
  const unit = (width - left) / answer.course.reduce((sum, [phase]) => sum + lengths[phase], 0);
  let x = left, mark;
  const shapes = answer.course.map(([phase, start, peak, end]) => {
    const from = x, at = from + places[phase] * lengths[phase] * unit;
    x += lengths[phase] * unit;
    if (peak === highest) mark ??= { at, phase };
    return element("polygon", { class: phase, points: [from, bottom, from, y(start), at, y(peak), x, y(end), x, bottom].join(" ") });
  });
  const step = 2 ** Math.ceil(Math.log2(most / 5));
  const ticks = Array.from({ length: Math.floor(most / step) + 1 }, (_, index) => [
    element("line", { x1: left, x2: width, y1: y(index * step), y2: y(index * step) }),
    element("text", { x: left - 5, y: y(index * step) + 4, "text-anchor": "end" }, `${(index * step) / GIB}`),
  ]);
  const isLeft = mark.at < width / 2, words = `Peak ${gib(highest)} GiB`;
  const chart = element("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": `${words}, in the ${mark.phase} phase` },
    ...ticks, shapes, element("text", { x: left - 5, y: 9, "text-anchor": "end" }, "GiB"),
    element("line", { class: "capacity", x1: left, x2: width, y1: y(answer.capacity), y2: y(answer.capacity) }),
    element("text", { class: "capacity", x: isLeft ? width : left + 4, y: y(answer.capacity) - 4, "text-anchor": isLeft ? "end" : "start" }, "capacity"),
    element("circle", { class: "peak", cx: mark.at, cy: y(highest), r: 4 }),
    element("text", { class: "peak", x: mark.at + (isLeft ? 7 : -7), y: y(highest) - 5, "text-anchor": isLeft ? "start" : "end" }, words));
  const [shown, all] = answer.micro_batches;
  const notes = [
    `Stage ${answer.stage}${shown < all ? `, with ${shown} of its ${all} micro-batches; the others repeat the middle` : ""}.`,
    stage.peak > highest
      ? `It allocates more, ${gib(stage.peak)} GiB, once at the start (${stage.phase}).`
      : `The peak falls in ${stage.phase === "optimizer" ? "the optimizer's step" : stage.phase}${stage.module ? `, in ${stage.module}` : ""}.`,
  ];
  return [chart, legend({ activations: "forward", gradients: "backward", optimizer: "optimizer" }), element("p", { class: "dim" }, notes.join(" "))];
}

export function advice(answer, link) {
  const rows = answer.savings.map((saving, index) => {
    const words = [saving.flags.join(" "), saving.remove.length ? `remove ${saving.remove.join(" ")}` : ""].filter(Boolean).join("; ");
    return {
      Change: element("a", { id: `saving-${index}`, href: link(saving.state) }, element("code", {}, words), saving.cost ? ` (${saving.cost})` : ""),
      "Saves GiB": gib(saving.saving_bytes),
      Then: tag(saving.verdict),
    };
  });
  const changes = rows.length ? table(rows, ["Change", "Then"], "stack") : element("p", {}, "No single change lowers the peak.");
  return [changes, ...paragraphs(answer.notes, "dim")];
}

export function layouts(answer, link, state) {
  const notes = paragraphs(answer.notes, "note warn");
  if (answer.fewest_gpus) {
    notes.push(element("p", {}, element("a", { href: link({ ...state, gpus: answer.fewest_gpus }) }, `Try ${answer.fewest_gpus} GPUs`)));
  }
  if (!answer.rows.length) return notes;
  const rows = answer.rows.map((row, index) => ({
    Layout: element("a", { id: `layout-${index}`, class: "strong nowrap", href: link(row.state) }, `Use ${index + 1}`),
    ...row.cells,
  }));
  const made = table(rows, ["Layout", "Recompute", "Why"], "stack");
  answer.rows.forEach((row, index) => made.tBodies[0].rows[index].classList.toggle("chosen", link(row.state) === link({ ...state, stage: "" })));
  const note = `For a global batch of ${answer.batch}, with memory in GiB. Cost is against the first layout's: it ranks, and is no step time.`;
  return [...notes, element("div", { class: "scroll" }, made), ...paragraphs([note], "dim")];
}

/** A module's name is indented by its depth. Those that were opened or closed stay so from one answer to the next. */
const opened = new Map();

export function modules(answer) {
  const trees = answer.tables.flatMap(({ title, rows }) => {
    const depths = rows.map((row) => row.Module.search(/\S/));
    const made = table(rows.map((row) => ({ ...row, Module: row.Module.trim() })), ["Module"], "tree");
    const isOpen = (index) => opened.get(rows[index].Module) ?? depths[index] < 3;
    const refresh = () => {
      let closedAt = Infinity;
      [...made.tBodies[0].rows].forEach((row, index) => {
        row.hidden = depths[index] > closedAt;
        if (!row.hidden) closedAt = isOpen(index) ? Infinity : depths[index];
        row.querySelector("button")?.setAttribute("aria-expanded", isOpen(index));
      });
    };
    [...made.tBodies[0].rows].forEach(({ cells: [cell] }, index) => {
      cell.style.paddingLeft = `calc(16px + ${depths[index]} * var(--indent))`;
      if (!(depths[index + 1] > depths[index])) return;
      const button = element("button", { type: "button" }, cell.textContent);
      button.onclick = () => (opened.set(rows[index].Module, !isOpen(index)), refresh());
      cell.replaceChildren(button);
    });
    refresh();
    return [element("h3", {}, title), element("div", { class: "scroll" }, made)];
  });
  return [...trees, ...paragraphs([answer.note], "dim")];
}

export function differences(pinned, now) {
  if (pinned.refusal) return paragraphs([pinned.refusal], "note bad");
  const row = (name, show) => ({ What: name, Pinned: show(pinned), Now: show(now), Change: "" });
  const sizeRow = (name, bytes) => {
    const change = bytes(now) - bytes(pinned);
    return { ...row(`${name}, GiB`, (answer) => gib(bytes(answer))), Change: change ? `${change > 0 ? "+" : ""}${gib(change)}` : "" };
  };
  const parts = (answer) => answer.stages[answer.fullest].parts;
  const flags = Object.keys({ ...pinned.settings, ...now.settings }).filter((name) => pinned.settings[name] !== now.settings[name]);
  return [table([
    row("Verdict", (answer) => tag(answer.verdict)),
    row("GPUs", (answer) => `${answer.gpus}, ${answer.parallel}`),
    sizeRow("Peak", (answer) => answer.peak),
    sizeRow("Least headroom", (answer) => answer.headroom[0]),
    ...Object.keys(parts(now)).map((name) => sizeRow(capital(name), (answer) => parts(answer)[name])),
    ...flags.map((name) => row(element("code", {}, name), (answer) => element("code", {}, answer.settings[name] ?? "not set"))),
  ], ["What", "Pinned", "Now"], "")];
}
