// One workflow, live: its state, its timeline and its events.

import { listen } from "./connection.js";
import { showDetail } from "./detail.js";
import {
  byId, clockTime, compare, countOf, dateAndTime, dateWords, duration, element, hasWords,
  idElement, keepInAddress, lasted, recall, setText, STRINGS,
} from "./page.js";
import { Rows } from "./rows.js";
import { Timeline } from "./timeline.js";

// After this much quiet, a span that never ended stops growing.
const LIVE_SECONDS = 600;
// Sorting and pairing start afresh for each drawing, so a flood of events is drawn less often.
const [FLOOD, FLOOD_PAUSE_MS] = [50, 400];
const filter = byId("event-filter");
const onlyMarked = byId("only-marked");

export const open = (address, signal) => new WorkflowView(address, signal);

class WorkflowView {
  #id;
  #signal;
  #connection = null;
  #rows;
  #timeline;
  // By `order`, the text that sorts as the keys do. So a replay adds only what was missed.
  #known = new Map();
  // During a replay, the known events that it hasn't yet confirmed. Otherwise `null`.
  #unconfirmed = new Set();
  #events = [];
  #endings = [];
  #highest = "";
  #chosenKey;
  #link = { state: "connecting", problem: "" };
  // When the workflow was last known to be as it is shown.
  #heardAt = null;
  #hasNews = true;
  #isDue = false;
  #floodUntil = 0;
  #wasLive = false;
  #mustPoint;
  #mustFocusTimeline;

  constructor(address, signal) {
    [this.#id, this.#signal, this.#chosenKey] = [address.workflow, signal, address.event];
    filter.value = address.filter ?? "";
    onlyMarked.checked = Boolean(address.marked);
    document.title = byId("workflow-id").title = this.#id;
    // The heading wraps. Only an id that would take too many lines loses its middle.
    setText("workflow-id", this.#id.replace(/^(.{60}).{2,}(.{60})$/su, "$1…$2"));
    byId("back").href = recall("list") ?? "#";
    byId("workflow-view").dataset.chosenIn = address.in === "timeline" ? "timeline" : "events";
    this.#mustFocusTimeline = address.in === "timeline";
    byId("timeline-panel").hidden = byId("show-timeline").hidden = true;

    const options = (list) => {
      const choose = (event) => {
        byId("workflow-view").dataset.chosenIn = list;
        this.#choose(event);
      };
      const move = (event) => this.#chosenKey && choose(event);
      return { name: `${list} ${this.#id}`, choose, move, onFollow: () => this.#showState(), signal };
    };
    this.#rows = new Rows(byId("events"), { ...options("events"), keyOf: (e) => e.order, draw });
    this.#timeline = new Timeline(options("timeline"));
    // An address may name an event. After a reload, though, the reader's own place comes first.
    this.#mustPoint = this.#rows.isFollowing;

    const on = (target, name, act) => target.addEventListener(name, act, { signal });
    on(filter, "input", () => this.#onFilter());
    on(onlyMarked, "change", () => this.#onFilter());
    on(byId("newest"), "click", () => (this.#follow(), byId("events").focus()));
    on(byId("events"), "keydown", (event) => event.key === "End" && this.#follow());
    on(byId("show-timeline"), "click", () => this.#openTimeline());
    on(byId("close"), "click", () => this.#close());
    on(window, "keydown", (event) => event.key === "Escape" && event.target !== filter && this.#close());
    on(document, "visibilitychange", () => this.#connect());
    const ticker = setInterval(() => this.#tick(), 250);
    signal.addEventListener("abort", () => clearInterval(ticker));

    this.#show();
    byId("events").focus();
    this.#connect();
  }

  /** A workflow that has ended is followed only while its tab is in sight, in case of a retry. */
  #connect() {
    if (document.hidden && this.#outcome()) {
      this.#connection?.abort();
      this.#connection = null;
    } else if (!this.#connection) {
      this.#connection = new AbortController();
      const url = `events?${new URLSearchParams({ workflow: this.#id })}`;
      const signal = AbortSignal.any([this.#signal, this.#connection.signal]);
      listen(url, signal, (name, data) => this.#receive(name, data));
    }
  }

  #receive(name, data) {
    if (name === "message") this.#add(data);
    else if (name === "spans") this.#setSpans(data);
    else if (name === "replay") this.#unconfirmed = new Set(this.#known.keys());
    else if (name === "whole") this.#dropUnconfirmed();
    else if (name === "end") this.#link = { state: "stopped", problem: this.#link.problem };
    else if (name === "lost") this.#link = { state: "reconnecting", problem: data };
    else if (name === "refused") this.#link = { state: "refused", problem: data };
    else if (data.error) this.#link = { state: "retrying", problem: data.error };
    else this.#link = { state: data.has_read ? "live" : "reading", problem: "" };
    // A flood's last events are drawn by the next tick, or at once if they end the workflow.
    const isFlood = ["message", "spans"].includes(name) && !data.ending && performance.now() < this.#floodUntil;
    if (!isFlood) this.#showSoon();
  }

  #add(event) {
    this.#unconfirmed?.delete(event.order);
    const before = this.#known.get(event.order);
    if (before?.item === event.item) return;
    // In a replay the server can't know what came late.
    event.late ||= !before && event.order < this.#highest;
    if (event.order > this.#highest) this.#highest = event.order;
    this.#known.set(event.order, event);
    this.#hasNews = true;
  }

  #setSpans(changes) {
    for (const [order, span] of changes) {
      if (span) span.events = span.events.map((key) => this.#known.get(key));
      this.#known.get(order).span = span;
    }
    this.#hasNews = true;
  }

  #dropUnconfirmed() {
    for (const order of this.#unconfirmed) this.#known.delete(order);
    if (this.#unconfirmed.has(this.#highest)) {
      // Events were judged late against one that the table no longer has.
      this.#highest = [...this.#known.keys()].sort().at(-1) ?? "";
      for (const event of this.#known.values()) Object.assign(event, { late: false, text: null });
    }
    this.#hasNews ||= this.#unconfirmed.size > 0;
    this.#unconfirmed = null;
  }

  #follow() {
    this.#rows.toNewest();
    this.#timeline.rows.toNewest();
  }

  #choose(event) {
    this.#chosenKey = event?.key;
    this.#onChoice();
  }

  #close() {
    if (!this.#chosenKey) return;
    byId(byId("workflow-view").dataset.chosenIn).focus();
    this.#rows.undoNudge();
    this.#choose(null);
  }

  #onFilter() {
    this.#rows.point(null);
    this.#rows.toNewest();
    this.#onChoice();
  }

  #onChoice() {
    this.#mustPoint = true;
    const marked = onlyMarked.checked && "1";
    const list = this.#chosenKey && byId("workflow-view").dataset.chosenIn;
    keepInAddress({ workflow: this.#id, event: this.#chosenKey, in: list, filter: filter.value, marked });
    this.#show();
  }

  /** "completed" or "failed" if the workflow has ended. The last decides, as in workflows/outcome.py. */
  #outcome() {
    return this.#endings.at(-1)?.ending;
  }

  #tick() {
    // A hidden tab is given no frames, but must still learn of an ending.
    if (document.hidden) return this.#takeNews(), this.#connect();
    if (this.#hasNews && performance.now() >= this.#floodUntil) this.#showSoon();
    this.#showState();
    if (this.#timeline.hasOpenSpan) this.#showTimeline();
  }

  /** Once a frame at most, however many messages come. */
  #showSoon() {
    if (this.#isDue) return;
    this.#isDue = true;
    requestAnimationFrame(() => {
      this.#isDue = false;
      if (!this.#signal.aborted) this.#show();
    });
  }

  #takeNews() {
    if (!this.#hasNews) return;
    this.#hasNews = false;
    if (this.#known.size - this.#events.length > FLOOD) this.#floodUntil = performance.now() + FLOOD_PAUSE_MS;
    this.#events = [...this.#known.values()].sort((one, other) => compare(one.order, other.order));
    this.#endings = this.#events.filter((event) => event.ending);
    this.#timeline.setEvents(this.#events, this.#endings);
    byId("events").classList.toggle("agents", this.#events.some((event) => event.agent));
  }

  #show() {
    this.#takeNews();
    const all = this.#events;
    const chosen = this.#chosenKey ? all.find((event) => event.key === this.#chosenKey) : undefined;
    const span = this.#timeline.spanOf(chosen);
    this.#placeTimeline();
    showDetail(chosen ? [...new Set([chosen, ...(span?.events ?? [])])] : []);
    // After a reload, the focus goes back to the timeline, once that has come.
    if (this.#mustFocusTimeline && byId("timeline").clientHeight) {
      this.#mustFocusTimeline = false;
      if ([byId("events"), document.body].includes(document.activeElement)) byId("timeline").focus();
    }
    this.#showState();

    const fits = hasWords(filter.value);
    const shown = all.filter(
      (event) =>
        (!onlyMarked.checked || event.failed || event.late) &&
        (!filter.value || fits((event.text ??= searchable(event)))),
    );
    setText("event-count", countOf(shown.length, all.length));
    const none = this.#link.state === "live" ? "No events yet. They will appear as they come." : "";
    const noMatch = this.#unconfirmed ? "No match yet. Still looking…" : "No event matches.";
    this.#rows.show(shown, all.length ? noMatch : none);
    this.#showTimeline();
    if (this.#mustPoint && chosen) {
      this.#mustPoint = false;
      this.#rows.point(chosen.order);
      this.#timeline.rows.point(span?.key ?? null);
    }
  }

  /** On a page that is being read, the timeline waits to be asked for if it would cover a row. */
  #placeTimeline() {
    const [panel, offer, events] = ["timeline-panel", "show-timeline", "events"].map(byId);
    if (this.#timeline.isEmpty) panel.hidden = offer.hidden = true;
    else if (panel.hidden && offer.hidden) {
      panel.hidden = false;
      const isWanted = byId("workflow-view").dataset.chosenIn === "timeline";
      panel.hidden = this.#wasLive && !isWanted && events.scrollHeight > events.clientHeight;
      offer.hidden = !panel.hidden;
    }
    this.#wasLive ||= this.#link.state === "live";
  }

  #openTimeline() {
    [byId("timeline-panel").hidden, byId("show-timeline").hidden] = [false, true];
    // In a narrow window, the item has the timeline's place.
    if (!byId("timeline").clientHeight) this.#close();
    byId("timeline").focus();
  }

  #showTimeline() {
    if (this.#link.state !== "live") this.#timeline.show("unknown");
    else if (this.#heardAt - this.#events.at(-1)?.at < LIVE_SECONDS) this.#timeline.show("running", this.#heardAt);
    else this.#timeline.show("unfinished");
  }

  #showState() {
    const { state, problem } = this.#link;
    const [events, outcome] = [this.#events, this.#outcome()];
    if (state === "live") this.#heardAt = Date.now() / 1000;
    const word = outcome ?? (state === "live" && !events.length ? "waiting" : state);
    byId("state").className = `badge ${word}`;
    setText("state", outcome ? `ended: ${word}` : word);
    setText("problem", problem);
    setText("endings", aboutEndings(events, this.#endings));
    const start = events[0]?.at;
    const took = lasted(start, events.at(-1)?.at, outcome ? null : this.#heardAt);
    setText("extent", start ? dateAndTime(start) + (took && ` · ${took}`) : "");
    const isFollowing = this.#rows.isFollowing && this.#timeline.rows.isFollowing;
    // A workflow that goes on after an ending has something to follow until it ends again.
    byId("newest").classList.toggle("idle", isFollowing || Boolean(events.at(-1)?.ending));
  }
}

/** Empty unless the workflow went on after an ending. */
function aboutEndings(events, endings) {
  const after = events.length - 1 - events.lastIndexOf(endings.at(-1));
  if (!endings.length || (endings.length === 1 && !after)) return "";
  const outcomes = endings.map((event) => event.ending).join(", then ");
  const more = after ? `, then ${after.toLocaleString()} more event${after > 1 ? "s" : ""}` : "";
  return (endings.length > 1 ? `${endings.length} endings: ` : "") + outcomes + more;
}

/** The words of the event's row, and its whole item with the strings as they were written. */
function searchable({ item, summary, error, call, at, took, failed, late }) {
  const plain = item.replace(STRINGS, (string) => JSON.parse(string));
  const times = [dateWords(at), at !== null && clockTime(at), took !== null && duration(took)];
  const words = [call, failed && "failed", late && "late", ...times, error, summary, plain];
  return words.filter(Boolean).join(" ").toLowerCase();
}

function draw(row, event) {
  const about = element("span", "about");
  if (event.late) about.append(element("span", "badge late", "late"), " ");
  if (event.failed) about.append(element("span", "badge failed", "failed"), " ");
  about.append(element("span", "name", event.call), " ", event.failed ? "" : event.status, " ");
  about.append(element("span", "wrong", event.error.slice(0, 300)), " ");
  about.append(element("span", "dim", event.summary));
  Object.assign(row, { className: "row event", title: event.key });
  row.replaceChildren(
    event.at === null ? idElement("dim", event.key) : element("span", "dim", clockTime(event.at)),
    element("span", "", event.type ?? ""),
    idElement("wide who", event.agent),
    about,
    element("span", "wide number dim", event.took === null ? "" : duration(event.took)),
  );
}
