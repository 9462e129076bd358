const PAGE = 24;  // samples; each is decoded at its full size
const FIELDS = ["name", "source", "weather", "reason", "prompt", "status", "scores", "image", "mask", "holdsIds"];
const STORAGE_KEY = "whitecap marks " + location.pathname;

const byId = id => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const samples = data.rows.map(row => Object.fromEntries(FIELDS.map((field, index) => [field, row[index]])));
const previews = new Map(data.previews);
const filters = byId("filters").elements;
const viewer = byId("viewer");

let matches = [];
let current = 0;  // in matches
let shownFrom = -1;
let marks = storedMarks();
let areMarksKept = true;
let folder = pageFolder();

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// Marks

// A mark holds for the status that its sample had, so it lapses once the command has been run.
function storedMarks() {
  try {
    const stored = new Map(JSON.parse(localStorage.getItem(STORAGE_KEY)));
    return new Set(samples.filter(one => stored.get(one.name) === one.status));
  } catch {
    return new Set();
  }
}

function storeMarks() {
  try {
    localStorage.setItem(STORAGE_KEY, JSON.stringify([...marks].map(one => [one.name, one.status])));
  } catch {
    areMarksKept = false;
  }
}

function toggleMark(sample) {
  if (sample?.image && !marks.delete(sample)) marks.add(sample);
  storeMarks();
  showMarks();
}

function pageFolder() {
  try {
    const path = decodeURIComponent(location.pathname).replace(/\/[^/]*$/, "").replace(/^\/(?=[A-Za-z]:\/)/, "");
    return location.protocol === "file:" ? path || "/" : ".";
  } catch {  // its name is not UTF-8
    return ".";
  }
}

function quoted(word) {
  return /^[\w./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`;
}

function command() {
  const lines = [];
  for (const undo of [false, true]) {
    const words = [folder, ...[...marks].filter(one => (one.status === "vetoed") === undo).map(one => one.name)];
    const options = [...(undo ? ["--undo"] : []), ...(words.some(word => word.startsWith("-")) ? ["--"] : [])];
    if (words.length > 1) lines.push(["whitecap", "veto", ...options, ...words.map(quoted)].join(" "));
  }
  return lines.join("\n");
}

function showMarks() {
  byId("marks").hidden = marks.size === 0;
  byId("marked-count").textContent = `${marks.size} marked` + (areMarksKept ? "" : ", which this browser will not keep");
  byId("command").value = command();
  for (const [offset, card] of [...byId("samples").children].entries()) {
    showMark(card, card.querySelector("button"), matches[shownFrom + offset]);
  }
  if (matches.length) showMark(viewer, byId("mark"), matches[current]);
}

function showMark(frame, button, sample) {
  frame.classList.toggle("marked", marks.has(sample));
  button.ariaPressed = marks.has(sample);
  button.disabled = !sample.image;
  button.textContent = marks.has(sample) ? "Marked" : "Mark";
}

// Pictures

function strip([reason, jpeg]) {
  return element("img", {src: "data:image/jpeg;base64," + jpeg, alt: reason ?? "Source, result and label"});
}

function picture(sample) {
  const frame = element("div", {className: "picture"});
  const fallBack = text => {
    const preview = previews.get(sample.name)?.at(-1);
    frame.replaceChildren(preview ? strip(preview) : element("p", {}, text));
  };
  if (!sample.image) {
    fallBack("No picture was kept.");
    return frame;
  }
  const image = element("img", {src: "./" + sample.image, alt: sample.name, className: "image"});
  const label = element("img", {src: "./" + sample.mask, alt: "", className: sample.holdsIds ? "label ids" : "label"});
  image.onerror = () => fallBack("The image has been moved or deleted.");
  label.onerror = () => label.remove();
  frame.append(image, label);
  return frame;
}

function outline(sample) {
  const scores = Object.entries(sample.scores).map(([name, value]) => `${name} ${value}`);
  return [sample.status, sample.weather, ...scores, sample.reason].filter(Boolean).join(", ");
}

function card(sample, index) {
  const shown = Object.assign(picture(sample), {onclick: () => openViewer(index)});
  const caption = element("span", {}, element("b", {}, sample.source), element("br"), outline(sample));
  const mark = element("button", {onclick: () => { choose(index); toggleMark(sample); }});
  return element("figure", {title: sample.name, tabIndex: -1}, shown, element("figcaption", {}, caption, mark));
}

function showInViewer(sample) {
  byId("stage").replaceChildren(picture(sample));
  const strips = (previews.get(sample.name) ?? []).map(preview => element("figure", {},
    strip(preview),
    element("figcaption", {}, "Source, result and label" + (preview[0] ? ` of an attempt: ${preview[0]}` : "")),
  ));
  byId("facts").replaceChildren(
    element("p", {}, `${current + 1} of ${matches.length}: `, element("b", {}, sample.name), `, from ${sample.source}`),
    element("p", {}, outline(sample)),
    element("p", {}, sample.prompt ?? ""),
    ...strips,
  );
}

// Choosing

function choose(index) {
  current = Math.max(Math.min(index, matches.length - 1), 0);
  const from = current - current % PAGE;
  const to = Math.min(from + PAGE, matches.length);
  if (from !== shownFrom) {
    shownFrom = from;
    byId("samples").replaceChildren(...matches.slice(from, to).map((sample, offset) => card(sample, from + offset)));
  }
  for (const [offset, one] of [...byId("samples").children].entries()) one.classList.toggle("current", from + offset === current);
  byId("position").textContent = to ? `${from + 1} to ${to} of ${matches.length}` : "No sample fits these filters.";
  byId("previous").disabled = from === 0;
  byId("next").disabled = to === matches.length;
  if (viewer.open) showInViewer(matches[current]);
  showMarks();
}

function step(by) {
  choose(current + by);
  const chosen = document.querySelector("#samples .current");
  chosen?.focus({preventScroll: true});
  chosen?.scrollIntoView({block: "nearest"});
}

function openViewer(index) {
  if (!matches.length || viewer.open) return;
  viewer.showModal();
  viewer.focus();
  choose(index);
}

function applyFilters() {
  const {status, weather, source, search, score, least, most, order} = Object.fromEntries(new FormData(byId("filters")));
  const words = search.toLowerCase().split(/\s+/).filter(Boolean);
  const fits = one =>
    (!status || one.status === status) &&
    (!weather || one.weather === weather) &&
    (!source || one.source.toLowerCase().includes(source.trim().toLowerCase())) &&
    (!least || one.scores[score] >= Number(least)) &&
    (!most || one.scores[score] <= Number(most)) &&
    (!filters.marked.checked || marks.has(one)) &&
    words.every(word => [one.name, one.prompt, one.reason].some(text => text?.toLowerCase().includes(word)));
  matches = samples.filter(fits);
  if (order === "newest first") matches.reverse();
  if (order.endsWith("score")) {
    const key = one => score in one.scores ? (order === "lowest score" ? 1 : -1) * one.scores[score] : Number.MAX_VALUE;
    matches.sort((a, b) => key(a) - key(b));
  }
  shownFrom = -1;
  choose(0);
}

function offer(select, values, ...first) {
  const distinct = [...new Set(values)].filter(Boolean).sort();
  select.append(...first, ...distinct.map(value => new Option(value, value)));
  select.parentElement.style.display = distinct.length ? "" : "none";
}

// Input

function toggleLabels() {
  const areHidden = document.body.classList.toggle("without-labels");
  for (const button of document.querySelectorAll(".toggle-label")) button.ariaPressed = !areHidden;
}

function toggleZoom() {
  byId("zoom").ariaPressed = viewer.classList.toggle("zoomed");
}

const KEYS = {
  arrowright: () => step(1),
  arrowleft: () => step(-1),
  x: () => toggleMark(matches[current]),
  enter: () => openViewer(current),
  l: toggleLabels,
  z: toggleZoom,
};

document.onkeydown = event => {
  const action = KEYS[event.key.toLowerCase()];
  const isForControl = event.target.matches("input:not([type=checkbox]), select, textarea") ||
    (event.key === "Enter" && event.target.matches("button, a"));
  if (action && !isForControl && !(event.ctrlKey || event.metaKey || event.altKey)) {
    event.preventDefault();
    action();
  }
};
byId("filters").oninput = applyFilters;
byId("filters").onsubmit = event => event.preventDefault();
byId("filters").onkeydown = event => {  // Enter leaves a filter for the pictures
  if (event.key === "Enter" && !event.target.matches("select")) {
    event.stopPropagation();
    step(0);
  }
};
byId("previous").onclick = () => choose(shownFrom - PAGE);
byId("next").onclick = () => choose(shownFrom + PAGE);
byId("back").onclick = () => step(-1);
byId("forward").onclick = () => step(1);
byId("mark").onclick = () => toggleMark(matches[current]);
byId("zoom").onclick = toggleZoom;
byId("close").onclick = () => viewer.close();
viewer.onclose = () => step(0);
for (const button of document.querySelectorAll(".toggle-label")) Object.assign(button, {onclick: toggleLabels, ariaPressed: true});
byId("folder").value = folder;
byId("folder").oninput = event => {
  folder = event.target.value || ".";
  showMarks();
};
byId("copy").onclick = () => {
  byId("command").select();
  navigator.clipboard?.writeText(command());
};
byId("clear").onclick = () => {
  if (!confirm(`Clear all ${marks.size} marks?`)) return;
  marks.clear();
  storeMarks();
  showMarks();
};
onstorage = () => {  // the page is open in another tab too
  marks = storedMarks();
  showMarks();
};

offer(filters.status, samples.map(one => one.status), new Option("all", ""));
offer(filters.weather, samples.map(one => one.weather), new Option("all", ""));
offer(filters.score, samples.flatMap(one => Object.keys(one.scores)));
for (const bound of [filters.least, filters.most]) bound.parentElement.style.display = filters.score.parentElement.style.display;
if (samples.some(one => one.status === "kept")) filters.status.value = "kept";
storeMarks();  // without those that have lapsed
applyFilters();
