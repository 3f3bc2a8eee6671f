// The chosen event's whole item. For a span's start or end, the other one too.

import { byId, clockTime, dateAndTime, element, setText } from "./page.js";

const TOKENS = /"[^"\\]*(?:\\.[^"\\]*)*"|\{\}|\[\]|[^\s",:[\]{}]+|\S/g;
// A longer item gets no colours or line breaks of ours: an element for each would take seconds.
const LONGEST_DRESSED = 50_000;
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
  const tokens = json.match(TOKENS);
  const isDressed = json.length <= LONGEST_DRESSED;
  let depth = 0;
  const newLine = (change) => `\n${"  ".repeat((depth += change))}`;
  const parts = tokens.map((token, at) => {
    if (token === "{" || token === "[") return token + newLine(1);
    if (token === "}" || token === "]") return newLine(-1) + token;
    if (token === ",") return token + newLine(0);
    if (token[0] !== '"') return token === ":" ? ": " : token;
    if (!isDressed) return unescaped(token);
    return tokens[at + 1] === ":" ? element("b", "", unescaped(token)) : text(token);
  });
  return element("pre", "", ...(isDressed ? parts : [parts.join("")]));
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
