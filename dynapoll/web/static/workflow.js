// One workflow, live: its state, its timeline and its events.

import { listen } from "./connection.js";
import { showDetail } from "./detail.js";
import {
  byId, clockTime, compare, countOf, dateAndTime, duration, element, hasWords, keepInAddress,
  setText,
} from "./page.js";
import { Rows } from "./rows.js";
import { Timeline } from "./timeline.js";

// After this much quiet, a span that never ended stops growing.
const LIVE_SECONDS = 600;
const filter = byId("event-filter");
const onlyMarked = byId("only-marked");

export const open = (address, signal) => new WorkflowView(address, signal);

class WorkflowView {
  #id;
  #signal;
  #rows;
  #timeline;
  // By `order`, the text that sorts as the keys do. So a replay adds only what was missed.
  #known = new Map();
  #events = [];
  #highest = "";
  #chosenKey;
  #mustPoint = true;
  #link = { state: "connecting", problem: "" };
  #hasNews = true;
  #isDue = false;

  constructor(address, signal) {
    [this.#id, this.#signal, this.#chosenKey] = [address.workflow, signal, address.event];
    filter.value = address.filter ?? "";
    onlyMarked.checked = Boolean(address.marked);
    document.title = byId("workflow-id").title = this.#id;
    setText("workflow-id", this.#id);

    const following = { events: true, timeline: true };
    const options = (name) => ({
      choose: (event) => this.#choose(event),
      move: (event) => this.#chosenKey && this.#choose(event),
      onFollow: (isFollowing) => {
        following[name] = isFollowing;
        if (name === "events" && isFollowing) this.#timeline.rows.follow();
        byId("newest").hidden = following.events && following.timeline;
      },
      signal,
    });
    this.#rows = new Rows(byId("events"), { ...options("events"), keyOf: (e) => e.order, draw });
    this.#timeline = new Timeline(options("timeline"));
    this.#rows.follow();

    const on = (target, name, act) => target.addEventListener(name, act, { signal });
    on(filter, "input", () => this.#onChoice());
    on(onlyMarked, "change", () => this.#onChoice());
    on(byId("newest"), "click", () => (this.#rows.follow(), byId("events").focus()));
    on(byId("close"), "click", () => this.#close());
    on(window, "keydown", (event) => event.key === "Escape" && event.target !== filter && this.#close());
    const ticker = setInterval(() => this.#timeline.isLive && this.#timeline.show(this.#now()), 250);
    on(signal, "abort", () => clearInterval(ticker));

    this.#show();
    byId("events").focus();
    const url = `events?${new URLSearchParams({ workflow: this.#id })}`;
    listen(url, signal, (name, data) => this.#receive(name, data));
  }

  #receive(name, data) {
    if (name === "message") this.#add(data);
    else if (name === "end") this.#link = { state: data.reason, problem: "", hasEnded: true };
    else if (name === "lost") this.#link = { state: "reconnecting", problem: data };
    else if (name === "refused") this.#link = { state: "refused", problem: data };
    else if (data.error) this.#link = { state: "retrying", problem: data.error };
    else this.#link = { state: data.has_read ? "live" : "reading", problem: "" };
    this.#showSoon();
  }

  #add(event) {
    if (this.#known.has(event.order)) return;
    // In a replay the server can't know what came late. A terminal event is held back on purpose.
    event.late ||= event.order < this.#highest && !event.terminal;
    if (event.order > this.#highest) this.#highest = event.order;
    this.#known.set(event.order, event);
    this.#hasNews = true;
  }

  #choose(event) {
    this.#chosenKey = event?.key;
    this.#onChoice();
  }

  #close() {
    if (!document.activeElement.matches(".rows")) byId("events").focus();
    this.#choose(null);
  }

  #onChoice() {
    this.#mustPoint = true;
    const marked = onlyMarked.checked && "1";
    keepInAddress({ workflow: this.#id, event: this.#chosenKey, filter: filter.value, marked });
    this.#show();
  }

  #now() {
    const now = Date.now() / 1000;
    const isLive = this.#link.state === "live" && now - this.#events.at(-1)?.at < LIVE_SECONDS;
    return isLive ? now : null;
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

  #show() {
    if (this.#hasNews) {
      this.#hasNews = false;
      this.#events = [...this.#known.values()].sort((one, other) => compare(one.order, other.order));
      this.#timeline.setEvents(this.#events);
      byId("events").classList.toggle("agents", this.#events.some((event) => event.agent));
    }
    const all = this.#events;
    const chosen = this.#chosenKey ? all.find((event) => event.key === this.#chosenKey) : undefined;
    const span = this.#timeline.spanOf(chosen);
    showDetail(chosen ? [...new Set([chosen, ...(span?.events ?? [])])] : []);
    this.#showState();

    const fits = hasWords(filter.value);
    const shown = all.filter(
      (event) =>
        (!onlyMarked.checked || event.failed || event.late) &&
        (!filter.value || fits((event.text ??= searchable(event)))),
    );
    setText("event-count", countOf(shown.length, all.length));
    const none = this.#link.state === "live" ? "No events yet. They will appear as they come." : "";
    this.#rows.show(shown, { textIfEmpty: all.length ? "No event matches." : none });
    this.#timeline.show(this.#now());
    if (this.#mustPoint && chosen) {
      this.#mustPoint = false;
      this.#rows.point(chosen.order);
      this.#timeline.rows.point(span?.key ?? null);
    }
  }

  #showState() {
    const { state, problem, hasEnded } = this.#link;
    const word = state === "live" && !this.#events.length ? "waiting" : state;
    byId("state").className = `badge ${word}`;
    setText("state", hasEnded ? `ended: ${word}` : word);
    setText("problem", problem);
    const [start, end] = [this.#events[0]?.at, this.#events.at(-1)?.at];
    setText("extent", start && end ? `${dateAndTime(start)} · ${duration(end - start)}` : "");
  }
}

/** The whole item's text, with its strings as they were written. */
function searchable({ item, call }) {
  const plain = item.replace(/"[^"\\]*(?:\\.[^"\\]*)*"/g, (token) => JSON.parse(token));
  return `${call} ${plain}`.toLowerCase();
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
    element("span", "dim", event.at === null ? event.key : clockTime(event.at)),
    element("span", "", event.type ?? ""),
    element("span", "wide who", event.agent),
    about,
    element("span", "wide number dim", event.took === null ? "" : duration(event.took)),
  );
}
