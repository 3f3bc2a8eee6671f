// The agents' spans and their tool calls, in the order that they started. So a new one comes last,
// and moves no other.

import { byId, duration, element, idElement } from "./page.js";
import { Rows } from "./rows.js";

// With more rows than this, the scale fits the calls in sight. They would be slivers otherwise.
const MOST_ROWS_AT_FULL_SCALE = 60;
const TICKS = [0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 30, 60, 120, 300, 600, 1800, 3600];
const ROOM_FOR_A_TICK = 90;

export class Timeline {
  #spans = [];
  #spanOfEvent = new Map();
  #hasAgents = false;
  #origin = 0;
  #latest = 0;
  #openWord = "";
  #from = 0;
  #length = 1;
  /** Whether any span has no end yet, and may still get one. */
  hasOpenSpan = false;

  constructor({ choose, move, ...options }) {
    this.rows = new Rows(byId("timeline"), {
      ...options,
      keyOf: (span) => span.key,
      draw: (row, span) => this.#draw(row, span),
      beforeDraw: (spans) => this.#scale(spans),
      choose: (span) => choose(span.events[0]),
      move: (span) => move(span.events[0]),
    });
  }

  setEvents(events, endings) {
    const spans = (this.#spans = events.map((event) => event.span).filter(Boolean));
    spans.sort((one, other) => one.start - other.start || (one.call !== null) - (other.call !== null));
    this.#spanOfEvent.clear();
    for (const span of spans) {
      span.key = span.events[0].order;
      // A span with no end reaches to the end of its run. While that goes on, this is undefined.
      span.reach = span.unpaired
        ? span.start
        : (span.end ?? endings.find((ending) => ending.at >= span.events.at(-1).at)?.at);
      for (const event of span.events) this.#spanOfEvent.set(event, span);
    }
    this.hasOpenSpan = spans.some((span) => span.reach === undefined);
    this.#hasAgents = spans.some((span) => span.agent !== spans[0].agent);
    this.#origin = spans[0]?.start;
    const reach = (span) => span.reach ?? Math.max(span.start, events.at(-1).at ?? 0);
    this.#latest = spans.reduce((most, span) => Math.max(most, reach(span)), 0);
  }

  /** `openWord` is what to call a span with no end. Such spans grow to `now`, if that is given. */
  show(openWord, now) {
    this.#openWord = openWord;
    if (this.hasOpenSpan) this.#latest = Math.max(this.#latest, now ?? 0);
    this.rows.show(this.#spans);
  }

  get isEmpty() {
    return !this.#spans.length;
  }

  spanOf(event) {
    return this.#spanOfEvent.get(event);
  }

  #scale(inSight) {
    const calls = inSight.filter((span) => span.call !== null);
    const fitted = calls.length ? calls : inSight;
    const isZoomed = this.#spans.length > MOST_ROWS_AT_FULL_SCALE && fitted.length;
    const from = isZoomed ? Math.min(...fitted.map((span) => span.start)) : this.#origin;
    const to = isZoomed ? Math.max(...fitted.map((span) => span.reach ?? this.#latest)) : this.#latest;
    [this.#from, this.#length] = [from, to - from || 1];
    const least = (this.#length * ROOM_FOR_A_TICK) / Math.max(byId("axis").clientWidth, 1);
    const step = TICKS.find((tick) => tick >= least) ?? Math.ceil(least / 3600) * 3600;
    const ticks = [];
    const before = from - this.#origin;
    for (let n = Math.ceil(before / step); n * step <= before + this.#length - least / 2; n++) {
      const seconds = n * step;
      ticks.push(element("span", "", tickText(seconds, step)));
      ticks.at(-1).style.left = `${this.#percent(this.#origin + seconds)}%`;
    }
    byId("axis").replaceChildren(...ticks);
  }

  #percent(time) {
    return Math.min(Math.max((time - this.#from) / this.#length, 0), 1) * 100;
  }

  #draw(row, { agent, call, start, end, reach, failed, unpaired, doubtful, remark, events }) {
    Object.assign(row, { className: `row span ${call === null ? "agent" : "call"}`, title: call ?? agent });
    const name = idElement("name", call ?? agent);
    if (call !== null && this.#hasAgents) name.append(" ", element("span", "dim", agent));
    const bar = element("span", `bar ${failed ? "failed" : end === null ? "open" : doubtful ? "doubtful" : ""}`);
    bar.style.left = `${this.#percent(start)}%`;
    bar.style.right = `${100 - this.#percent(reach ?? this.#latest)}%`;
    const word = unpaired ? "unpaired" : reach === undefined ? this.#openWord : "unfinished";
    const note = element("span", "number dim", end === null ? word : "");
    // An end with no start and no duration says only when the call happened.
    if (end > start) note.append(duration(end - start));
    // The note has no room for this, and would run over the bar.
    if (remark) name.prepend(element("span", "badge", remark), " ");
    if (failed) note.prepend(element("span", "badge failed", "failed"), " ");
    if (events.some((event) => event.late)) note.prepend(element("span", "badge late", "late"), " ");
    row.replaceChildren(name, element("span", "track", bar), note);
  }
}

/** Seconds since the start: "1.5 s", or from a minute on as a stopwatch has it, "2:01:10". */
function tickText(seconds, step) {
  if (seconds < 60 && step < 60) return `${Number(seconds.toFixed(2))} s`;
  const rest = new Date(Math.round(seconds * 1000)).toISOString().slice(14, step < 1 ? 22 : 19);
  return seconds < 3600 ? rest : `${Math.floor(seconds / 3600)}:${rest}`;
}
