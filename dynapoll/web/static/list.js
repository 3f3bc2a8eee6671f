// The table's workflows. The server decides when to read the table; this only asks what it knows.

import { GONE } from "./connection.js";
import {
  addressOf, byId, compare, countOf, dateAndTime, duration, element, hasWords, keepInAddress,
  pause, setText,
} from "./page.js";
import { Rows } from "./rows.js";

const filter = byId("workflow-filter");
const stateFilter = byId("state-filter");
// These last while a workflow is open, so that Back returns to the same place.
const rows = new Rows(byId("workflows"), { keyOf: (workflow) => workflow.id, draw });
let known = { version: "", workflows: [], age: null };

filter.oninput = stateFilter.onchange = () => {
  keepInAddress({ filter: filter.value, state: stateFilter.value });
  show();
};
byId("rescan").onclick = () => refresh({ rescan: 1 });

export async function open(address, signal) {
  filter.value = address.filter ?? "";
  stateFilter.value = address.state ?? "";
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
    answer = await fetch(`workflows?${query}`, { signal });
    text = await answer.text();
  } catch {
    return signal?.aborted || setText("list-problem", GONE);
  }
  if (!answer.ok) return setText("list-problem", text);
  const news = JSON.parse(text);
  known = { ...news, workflows: news.workflows?.sort(newestFirst) ?? known.workflows };
  setText("list-problem", known.error ?? "");
  show();
}

function newestFirst(one, other) {
  return (
    compare(other.start ?? 0, one.start ?? 0) ||
    compare(other.order, one.order) ||
    compare(one.id, other.id)
  );
}

function show() {
  byId("back").href = addressOf({ filter: filter.value, state: stateFilter.value });
  const { workflows, table = "dynapoll", age } = known;
  const fits = hasWords(filter.value);
  const shown = workflows.filter(
    ({ id, state, type, error }) =>
      state.startsWith(stateFilter.value) && fits(`${id} ${type} ${error}`.toLowerCase()),
  );
  if (!byId("list-view").hidden) document.title = table;
  setText("table", table);
  const more = known.partial ? ", and the table may have more" : "";
  setText("workflow-count", countOf(shown.length, workflows.length) + more);
  setText("scanned", age === null ? (known.scanning ? "Scanning…" : "") : scanned(age));
  const none = age !== null ? "The table has no workflows yet." : known.error ? "" : "Reading…";
  rows.show(shown, { textIfEmpty: workflows.length ? "No workflow matches." : none });
}

const scanned = (age) => (age < 10 ? "Scanned just now" : `Scanned ${duration(age)} ago`);

function draw(row, { id, state, first, start, end, type, error }) {
  Object.assign(row, { className: "row workflow", href: addressOf({ workflow: id }), title: id });
  row.replaceChildren(
    element("span", "name", id),
    element("span", "", element("span", `badge ${state}`, state)),
    element("span", "wide dim", start === null ? first : dateAndTime(start)),
    element("span", "number", start === null || end === null ? "" : duration(end - start)),
    element("span", "wide", type, " ", element("span", "wrong", error)),
  );
}
