// What a span is. It mirrors spans_of in events/spans.py, and a test holds the two together.

/** By their starts. Each also has the one or two events that it was made of. */
export function spansOf(events) {
  const spans = [];
  const unfinished = new Map();
  const marked = events.filter((event) => event.mark);
  for (const event of marked.sort((one, other) => one.mark.at - other.mark.at)) {
    const { at, agent, call, pairs_by, starts, took, failed } = event.mark;
    const pair = JSON.stringify(pairs_by || [agent, call]);
    if (!unfinished.has(pair)) unfinished.set(pair, []);
    const waiting = unfinished.get(pair);
    if (starts || !waiting.length) {
      const start = starts ? at : at - (took ?? 0);
      spans.push({ agent, call, start, end: null, failed: false, events: [] });
      waiting.push(spans.at(-1));
    }
    waiting.at(-1).events.push(event);
    if (!starts) Object.assign(waiting.pop(), { end: at, failed });
  }
  const isCall = (span) => span.call !== null;
  return spans.sort((one, other) => one.start - other.start || isCall(one) - isCall(other));
}
