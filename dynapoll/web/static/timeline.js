// Each agent's span, with its tool calls beneath it.

import { byId, duration, element } from "./page.js";
import { Rows } from "./rows.js";
import { spansOf } from "./spans.js";

// With more rows than this, the scale fits the calls in sight. They would be slivers otherwise.
const MOST_ROWS_AT_FULL_SCALE = 60;
const TICKS = [0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 30, 60, 120, 300, 600, 1800, 3600];
const ROOM_FOR_A_TICK = 90;

export class Timeline {
  #lines = [];
  #spanOfEvent = new Map();
  #newest = -1;
  #origin = 0;
  #latest = 0;
  #isLive = false;
  #from = 0;
  #length = 1;

  constructor({ choose, move, onFollow, signal }) {
    this.rows = new Rows(byId("timeline"), {
      keyOf: (line) => line.key,
      draw: (row, line) => this.#draw(row, line),
      beforeDraw: (lines) => this.#scale(lines),
      choose: (line) => choose(line.events[0]),
      move: (line) => line.isHeading || move(line.events[0]),
      onFollow,
      signal,
    });
  }

  setEvents(events) {
    const spans = spansOf(events);
    this.#spanOfEvent.clear();
    for (const span of spans) {
      span.key = span.events[0].order;
      for (const event of span.events) this.#spanOfEvent.set(event, span);
    }
    this.#lines = underTheirAgents(spans);
    this.#origin = spans[0]?.start;
    this.#newest = this.#lines.indexOf(spans.at(-1));
    // A span that hasn't ended has lasted until the last event, at least.
    const reach = (span) => span.end ?? Math.max(span.start, events.at(-1).at ?? 0);
    this.#latest = spans.reduce((most, span) => Math.max(most, reach(span)), 0);
    byId("timeline-panel").hidden = !spans.length;
  }

  get isLive() {
    return this.#isLive;
  }

  /** While `now` is given, unfinished spans grow towards it. */
  show(now) {
    this.#isLive = now !== null;
    if (this.#isLive && this.#lines.some((line) => line.end === null)) {
      this.#latest = Math.max(this.#latest, now);
    }
    this.rows.show(this.#lines, { newest: this.#newest });
  }

  spanOf(event) {
    return this.#spanOfEvent.get(event);
  }

  #scale(inSight) {
    const calls = inSight.filter((line) => line.call !== null);
    const fitted = calls.length ? calls : inSight.filter((line) => !line.isHeading);
    const isZoomed = this.#lines.length > MOST_ROWS_AT_FULL_SCALE && fitted.length;
    const from = isZoomed ? Math.min(...fitted.map((line) => line.start)) : this.#origin;
    const to = isZoomed ? Math.max(...fitted.map((line) => line.end ?? this.#latest)) : this.#latest;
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

  #draw(row, { agent, call, start, end, failed, events, isHeading }) {
    Object.assign(row, { className: `row span ${call === null ? "agent" : "call"}`, title: call ?? agent });
    const name = element("span", "name", call ?? agent);
    if (isHeading) return row.replaceChildren(name);
    const bar = element("span", `bar ${failed ? "failed" : end === null ? "open" : ""}`);
    bar.style.left = `${this.#percent(start)}%`;
    bar.style.right = `${100 - this.#percent(end ?? this.#latest)}%`;
    const unfinished = this.#isLive ? "running" : "unfinished";
    const note = element("span", "number dim", end === null ? unfinished : "");
    // An end with no start and no duration says only when the call happened.
    if (end > start) note.append(duration(end - start));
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

/** A call goes under its agent's latest span, or under a mere heading if there has been none. */
function underTheirAgents(spans) {
  const groups = [];
  const latest = new Map();
  for (const span of spans) {
    if (span.call === null || !latest.has(span.agent)) {
      const heading = { ...span, key: `${span.key}:`, call: null, isHeading: true };
      groups.push(span.call === null ? [] : [heading]);
      latest.set(span.agent, groups.at(-1));
    }
    latest.get(span.agent).push(span);
  }
  return groups.flat();
}
