// The chosen event's whole item, field by field. For an event of a span, the span's others too.

import { byId, clockTime, dateAndTime, element, idElement, STRINGS } from "./page.js";

const TOKENS = new RegExp(`${STRINGS.source}|[^\\s",:[\\]{}]+|[[\\]{}]`, "g");
// A longer map or list starts folded: an element for each of its values could take seconds.
const LONGEST_UNFOLDED = 10_000;
const HEADINGS = { start: "Start", update: "Update", end: "End" };
let shown = [];

/** `events` has the chosen one first, or is empty. */
export function showDetail(events) {
  const [chosen] = events;
  byId("detail").hidden = !chosen;
  // When a call ends, its end is added below. That keeps the reader's selection and focus.
  if (chosen !== shown[0] || !shown.every((event) => events.includes(event))) {
    byId("detail-title").replaceChildren(idElement("", chosen ? chosen.call || chosen.type || chosen.key : ""));
    byId("items").replaceChildren();
    byId("items").scrollTop = 0;
    shown = [];
  }
  const added = events.filter((event) => !shown.includes(event));
  shown = events;
  const errors = new Set(added.map((event) => event.error).filter(Boolean));
  byId("items").append(...[...errors].map((error) => element("p", "problem", error)), ...added.map(item));
}

function item(event) {
  const whole = parse(event.item);
  const when = element("span", "dim", event.at === null ? "" : dateAndTime(event.at));
  when.title = event.at === null ? "" : clockTime(event.at);
  const name = element("h3", "", HEADINGS[event.stage] ?? "Item");
  const heading = element("div", "tools", name, when, copyButton("the whole item", whole));
  return element("section", "", heading, element("div", "fields", ...whole.parts.map(field)));
}

function field(value) {
  const { name, json, parts } = value;
  const label = [copyButton(name, value), element("b", "", name), " "];
  if (!parts?.length) {
    return element("div", "field", ...label, element("span", json[0] === '"' ? "text" : "", asText(value)));
  }
  const size = element("span", "dim", `${json[0]}${parts.length.toLocaleString()}${json.at(-1)}`);
  const inner = element("div", "fields");
  const folder = element("details", "", element("summary", "field", ...label, size), inner);
  folder.ontoggle = () => {
    if (!inner.firstChild) for (const part of parts) inner.append(field(part));
  };
  if ((folder.open = json.length <= LONGEST_UNFOLDED)) folder.ontoggle();
  return folder;
}

function copyButton(name, value) {
  const button = Object.assign(element("button", "push", "Copy"), { ariaLabel: `Copy ${name}` });
  button.onclick = async () => {
    await navigator.clipboard.writeText(asText(value));
    button.textContent = "Copied";
  };
  button.onmouseleave = button.onblur = () => (button.textContent = "Copy");
  return button;
}

/** Text as it was written. Anything else as JSON, with its letters as letters and not as escapes. */
function asText({ json }) {
  if (json[0] === '"') return JSON.parse(json);
  return json.replace(STRINGS, (string) => JSON.stringify(JSON.parse(string)));
}

/** A tree in which each value keeps its own `json`, since JSON.parse would round numbers. */
function parse(json) {
  const tokens = json.matchAll(TOKENS);
  const next = () => tokens.next().value;
  function read(name, first) {
    if (!"{[".includes(first[0])) return { name, json: first[0] };
    const parts = [];
    let token;
    while (!"}]".includes((token = next())[0])) {
      parts.push(first[0] === "{" ? read(JSON.parse(token[0]), next()) : read(`${parts.length}`, token));
    }
    return { name, json: json.slice(first.index, token.index + 1), parts };
  }
  return read("", next());
}
