// The chosen event's whole item. For a span's start or end, the other one too.

import { byId, clockTime, dateAndTime, element, setText } from "./page.js";

const TOKENS = /"[^"\\]*(?:\\.[^"\\]*)*"|\{\}|\[\]|[^\s",:[\]{}]+|\S/g;
let shown = [];

/** `events` has the chosen one first, or is empty. */
export function showDetail(events) {
  byId("detail").hidden = !events.length;
  if (events.length === shown.length && events.every((event, at) => event === shown[at])) return;
  if (events[0] !== shown[0]) byId("items").scrollTop = 0;
  shown = events;
  const [chosen] = events;
  setText("detail-title", chosen ? chosen.call || chosen.type || chosen.key : "");
  const errors = new Set(events.map((event) => event.error).filter(Boolean));
  byId("items").replaceChildren(
    ...[...errors].map((error) => element("p", "problem", error)),
    ...events.flatMap((event) => [heading(event, events.length > 1), indented(event.item)]),
  );
}

function heading(event, isPaired) {
  const copy = element("button", "push", "Copy");
  copy.onclick = async () => {
    await navigator.clipboard.writeText(event.item);
    copy.textContent = "Copied";
  };
  const name = isPaired ? (event.mark.starts ? "Start" : "End") : "Item";
  const when = element("span", "dim", event.at === null ? "" : dateAndTime(event.at));
  when.title = event.at === null ? "" : clockTime(event.at);
  return element("div", "tools", element("h3", "", name), when, copy);
}

/** Works on the text, since JSON.parse would round numbers. */
function indented(json) {
  const block = element("pre", "");
  const tokens = json.match(TOKENS);
  let depth = 0;
  const newLine = (change) => `\n${"  ".repeat((depth += change))}`;
  for (const [at, token] of tokens.entries()) {
    if (token === "{" || token === "[") block.append(token + newLine(1));
    else if (token === "}" || token === "]") block.append(newLine(-1) + token);
    else if (token === ",") block.append(token + newLine(0));
    else if (token === ":") block.append(": ");
    else if (token[0] !== '"') block.append(token);
    else block.append(tokens[at + 1] === ":" ? element("b", "", unescaped(token)) : text(token));
  }
  return block;
}

/** With its letters as letters, not as \u escapes. */
const unescaped = (token) => JSON.stringify(JSON.parse(token));

/** The style sheet breaks the line after each \n, so that a prompt reads as it was written. */
function text(token) {
  const made = element("span", "text");
  for (const line of unescaped(token).match(/(?:[^\\]+|\\[^n])*(?:\\n|$)/g)) {
    if (line) made.append(element("span", "", line));
  }
  return made;
}
