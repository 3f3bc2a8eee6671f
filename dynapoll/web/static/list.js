// The table's workflows. The server decides when to read the table; this only asks what it knows.

import { GONE, LONGEST_SILENCE_MS } from "./connection.js";
import {
  addressOf, byId, compare, countOf, dateAndTime, dateWords, duration, element, hasWords,
  idElement, keepInAddress, lasted, pause, remember, setText,
} from "./page.js";
import { Rows } from "./rows.js";

const filter = byId("workflow-filter");
const stateFilter = byId("state-filter");
const inNaturalOrder = new Intl.Collator(undefined, { numeric: true }).compare;
let rows;
// This lasts while a workflow is open, so that Back has a list to show at once.
let known = { version: "", workflows: [], age: null };
// When the list was last known to be right. A running workflow's duration counts up to then.
let heardAt = 0;

export async function open(address, signal) {
  filter.value = address.filter ?? "";
  stateFilter.value = address.state ?? "";
  rows = new Rows(byId("workflows"), { name: "workflows", keyOf: ({ id }) => id, draw, signal });
  filter.oninput = stateFilter.onchange = () => {
    keepInAddress({ filter: filter.value, state: stateFilter.value });
    rows.point(null);
    rows.toNewest();
    show();
  };
  byId("rescan").onclick = () => refresh({ rescan: 1 }, signal);
  show();
  byId("workflows").focus();
  while (!signal.aborted) {
    // A tab in the background costs no reads.
    if (!document.hidden) await refresh({}, signal);
    await pause(known.scanning && known.age === null ? 0.2 : 1);
  }
}

async function refresh(extra, signal) {
  let answer, text;
  try {
    const query = new URLSearchParams({ version: known.version, ...extra });
    const patience = AbortSignal.timeout(LONGEST_SILENCE_MS / 2);
    answer = await fetch(`workflows?${query}`, { signal: AbortSignal.any([signal, patience]) });
    text = await answer.text();
  } catch {
    text = null;
  }
  if (signal.aborted) return;
  if (text === null || !answer.ok) {
    setText("scanned", "Out of date");
    return setText("list-problem", text ?? GONE);
  }
  const news = JSON.parse(text);
  known = { ...news, workflows: news.workflows?.sort(newestFirst) ?? known.workflows };
  if (known.is_current || !heardAt) heardAt = Date.now() / 1000;
  setText("list-problem", known.error ?? "");
  setText("scanned", scanStatus(known));
  show();
}

function newestFirst(one, other) {
  return (
    compare(other.start ?? 0, one.start ?? 0) ||
    compare(other.order, one.order) ||
    one.id - other.id ||
    inNaturalOrder(one.id, other.id)
  );
}

function scanStatus({ scanning, found, age, due_in, is_current }) {
  if (scanning) return `Scanning… ${found.toLocaleString()} found`;
  if (due_in === null) return is_current ? "Live from the stream" : "Out of date";
  const seconds = (time) => (time < 59 ? `${Math.ceil(time)} s` : duration(time));
  const last = age === null ? "Not scanned yet" : `Scanned ${age < 5 ? "just now" : `${seconds(age)} ago`}`;
  return `${last} · next in ${seconds(due_in)}`;
}

function show() {
  remember("list", addressOf({ filter: filter.value, state: stateFilter.value }));
  const { workflows, table = "dynapoll", age } = known;
  const fits = hasWords(filter.value);
  const shown = workflows.filter(
    (workflow) => workflow.state.startsWith(stateFilter.value) && (!filter.value || fits(searchable(workflow))),
  );
  document.title = table;
  setText("table", table);
  const more = known.partial ? ", and the table may have more" : "";
  // These may be in the state that was asked for, so they aren't left out in silence.
  const unknown = "unknown".startsWith(stateFilter.value) ? 0 : workflows.filter(isUnknown).length;
  const doubt = unknown ? ` (${unknown.toLocaleString()} unknown)` : "";
  setText("workflow-count", countOf(shown.length, workflows.length) + doubt + more);
  const none = age !== null ? "The table has no workflows yet." : known.error ? "" : "Reading…";
  const noMatch = age === null ? "No match yet. Still looking…" : "No workflow matches.";
  rows.show(shown, workflows.length ? noMatch : none);
}

const isUnknown = ({ state }) => state === "unknown";
const took = ({ state, start, end }) => lasted(start, end, state === "running" ? heardAt : null);

function searchable(workflow) {
  const { id, state, first, start, type, error } = workflow;
  workflow.text ??= `${id} ${state} ${type} ${error} ${dateWords(start) || first}`.toLowerCase();
  return `${workflow.text} ${took(workflow)} ${quietFor(workflow)}`;
}

function quietFor({ state, end }) {
  const isQuiet = ["running", "unknown"].includes(state) && end !== null && heardAt - end > 60;
  return isQuiet ? `${duration(heardAt - end)} ago ` : "";
}

function draw(row, workflow) {
  const { id, state, first, start, type, error } = workflow;
  const quiet = element("span", "dim", quietFor(workflow));
  Object.assign(row, { className: "row workflow", href: addressOf({ workflow: id }), title: id });
  const badge = element("span", `badge ${state}`, state);
  if (isUnknown(workflow)) badge.title = "Its latest events have no ending. Open it to read them all.";
  row.replaceChildren(
    element("span", "state", badge),
    idElement("name", id),
    element("span", "last", type, " ", quiet, element("span", "wrong", error.slice(0, 300))),
    start === null ? idElement("when dim", first) : element("span", "when dim", dateAndTime(start)),
    element("span", "number", took(workflow)),
  );
}
