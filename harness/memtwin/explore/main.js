// The address holds all of the page's state. The controls write to it, and every view is drawn from it.

import * as views from "./views.js";

const { element } = views;
const byId = (id) => document.getElementById(id);
const form = byId("controls");
// The server takes no more, and an address can hold little more.
const MOST_BYTES = 2 ** 19;
const PAUSE_BEFORE_SLOW_QUESTIONS = 250;

const decode = (text) => Object.fromEntries(new URLSearchParams(text));
const encode = (state) => `${new URLSearchParams(Object.entries(state).filter(([, value]) => value !== "").sort())}`;
const link = (other) => `#${encode({ ...other, pin })}`;

async function ask(question, about) {
  const body = JSON.stringify(about);
  if (new Blob([body]).size > MOST_BYTES) {
    return { refusal: "The page takes up to 512 KiB. Give a larger file to `memtwin explore` by its name.", controls: ["text", "flags"] };
  }
  try {
    const response = await fetch(question, { method: "POST", headers: { "Content-Type": "application/json" }, body });
    return await response.json();
  } catch {
    return { refusal: "`memtwin explore` did not answer. See the terminal in which it was started.", controls: [] };
  }
}

/** Keeps one request under way at most, and shows only the answer for the latest state. */
function follower(question, show) {
  let wanted, isBusy = false;
  return async (about) => {
    wanted = about;
    if (isBusy) return;
    isBusy = true;
    let asked, answer;
    while (asked !== wanted) answer = await ask(question, (asked = wanted));
    isBusy = false;
    show(answer, asked);
  };
}

/** Whatever had the focus keeps it, if the new content has its like. */
function fill(id, children) {
  const focused = document.activeElement.id;
  byId(id).replaceChildren(...children);
  byId(id).ariaBusy = false;
  if (focused && document.activeElement === document.body) byId(focused)?.focus({ preventScroll: true });
}

const start = await ask("start", {});
let state, pin, shown, pinned, lastEdited, typingIn, timer, replacesText;

function buildControls() {
  form.elements.model.append(...Object.entries(start.models).map(([value, name]) => new Option(name, value)));
  form.elements.gpu.append(...start.gpus.map((name) => new Option(name)));
  for (const [group, controls] of Map.groupBy(start.controls, (control) => control.group)) {
    const fields = controls.map(({ name, label, options, text, flag }) => {
      const input = options.length
        ? element("select", { name }, ["", ...options].map((option) => new Option(option)))
        : element("input", { name, title: flag, autocapitalize: "off", inputmode: text ? "text" : "numeric" });
      return element("label", { class: text ? "field double" : "field" }, label, input);
    });
    byId("others").before(element("fieldset", {}, element("legend", {}, group), fields));
  }
}

const inputs = () => form.querySelectorAll("[name]");

function showRefusal({ refusal, controls }) {
  for (const input of inputs()) {
    input.ariaInvalid = null;
    input.removeAttribute("aria-describedby");
  }
  byId("refusal").hidden = byId("stale").hidden = !refusal;
  byId("answer").classList.toggle("stale", Boolean(refusal));
  if (!refusal) return;
  const name = controls.includes(lastEdited) ? lastEdited : (controls[0] ?? lastEdited ?? "model");
  const input = form.elements[name] ?? form.elements.model;
  input.ariaInvalid = true;
  input.setAttribute("aria-describedby", "refusal");
  input.parentElement.after(byId("refusal"));
  byId("refusal").textContent = refusal;
  byId("stale").textContent = `There is no answer until "${input.parentElement.firstChild.data.trim()}" is mended.${shown ? " These are the last figures." : ""}`;
  Object.assign(byId("jump"), { className: "bad", textContent: "Refused" });
}

function showVerdict(answer) {
  showRefusal(answer);
  if (answer.refusal) return;
  shown = answer;
  const tone = views.TONES[answer.verdict], headline = views.capital(answer.verdict);
  document.title = `memtwin: ${answer.verdict}`;
  byId("answer").classList.add("started");
  byId("verdict").className = `card verdict ${tone}`;
  document.querySelector("h1").textContent = `${headline} on ${answer.gpus}`;
  Object.assign(byId("jump"), { className: tone, textContent: `${headline}: peak ${views.gib(answer.peak)} GiB` });
  byId("sentence").textContent = answer.sentence;
  byId("flags").textContent = answer.flags || "The job is as its source has it.";
  byId("remove").textContent = `They go after the model's own.${answer.remove.length ? ` First take out ${answer.remove.join(" ")}.` : ""}`;
  byId("copied").textContent = "";
  for (const [name, value] of Object.entries(answer.values)) {
    const input = form.elements[name];
    if (input.options) Object.assign(input.options[0], { value: "", text: `(${value})` });
    else input.placeholder = value;
  }
  fill("figures", views.figures(answer));
  fill("stages", views.stages(answer, (stage) => link({ ...state, stage })));
  showCourse();
  showComparison();
}

const showCourse = () => shown && fill("course", views.course(shown, byId("course").clientWidth));
const showComparison = () => shown && pinned && fill("differences", views.differences(pinned, shown));
const followVerdict = follower("verdict", showVerdict);
const followPinned = follower("verdict", (answer) => ((pinned = answer), showComparison()));
const slowFollowers = ["modules", "advice", "layouts"].map((question) =>
  follower(question, (answer, asked) => {
    if (asked !== state) return;
    // A refusal of the job itself stands beside its control, and leaves the last answers in place.
    if (!answer.refusal) fill(question, views[question](answer, link, state));
    else if (byId("refusal").hidden) fill(question, [element("p", { class: "note warn" }, answer.refusal)]);
  }));

function follow() {
  const before = pin;
  ({ pin = "", ...state } = location.hash.length > 1 ? decode(location.hash.slice(1)) : start.state);
  for (const input of inputs()) {
    if (input.value !== (state[input.name] ?? "")) input.value = state[input.name] ?? "";
    input.classList.toggle("unset", !input.value);
  }
  form.elements.text.parentElement.hidden = state.model !== "pasted";
  byId("comparison").hidden = !pin;
  followVerdict(state);
  if (pin && pin !== before) followPinned(decode(pin));
  for (const id of ["modules", "advice", "layouts"]) byId(id).ariaBusy = true;
  clearTimeout(timer);
  timer = setTimeout(() => slowFollowers.forEach((each) => each(state)), PAUSE_BEFORE_SLOW_QUESTIONS);
}

function go(address, replaces = false) {
  history[replaces ? "replaceState" : "pushState"](null, "", address);
  follow();
}

/** All that is typed into one field at a go is one step for Back. */
function edit(input) {
  const replaces = typingIn === input;
  lastEdited = input.name;
  typingIn = input.options ? null : input;
  // A pasted job brings its own settings and number of GPUs.
  const isNewJob = input.name === "text" ? replacesText : input.name === "model" && input.value === "pasted";
  const { model, text = "", gpu = "", memory = "" } = state;
  go(link({ ...(isNewJob ? { model, text, gpu, memory } : state), [input.name]: input.value }), replaces && !isNewJob);
}

function pinAnd(current, toPin) {
  typingIn = null;
  go(`#${encode({ ...current, pin: toPin })}`);
}

async function copy(text) {
  const said = await navigator.clipboard.writeText(text).then(() => "Copied", () => "The browser did not allow copying");
  byId("copied").textContent = said;
}

buildControls();
form.elements.text.onbeforeinput = ({ target }) => (replacesText = target.value && target.selectionEnd - target.selectionStart === target.value.length);
form.oninput = (event) => edit(event.target);
form.onchange = () => (typingIn = null);
form.onsubmit = (event) => event.preventDefault();
form.onkeydown = ({ key, target }) => {
  const factor = { ArrowUp: 2, ArrowDown: 0.5 }[key];
  if (!factor || target.inputMode !== "numeric") return;
  target.value = Math.max(1, Math.floor(factor * (target.value || target.placeholder)) || 1);
  typingIn = null;
  edit(target);
};
byId("pin").onclick = () => pinAnd(state, encode(state));
byId("swap").onclick = () => pinAnd(decode(pin), encode(state));
byId("unpin").onclick = () => (pinAnd(state, ""), byId("pin").focus());
byId("copy").onclick = () => copy(shown.flags);
byId("copy-all").onclick = () => copy(shown.all_flags);
byId("jump").onclick = () => (form.querySelector("[aria-invalid]") ?? document.querySelector("h1")).focus();
addEventListener("popstate", () => ((lastEdited = typingIn = null), follow()));
addEventListener("resize", showCourse);
go(location.hash || `#${encode(start.state)}`, true);
