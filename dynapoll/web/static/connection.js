// Server-sent events, read with fetch: an EventSource hides why it was refused.

import { pause } from "./page.js";

export const GONE = "Can't reach 'dynapoll ui'. Is it still running?";
// The server answers at once, and on a stream sends something every half second.
export const LONGEST_SILENCE_MS = 10_000;

/**
 * Calls `receive(name, data)` for each message until the one named "end", and reconnects meanwhile.
 * It adds two of its own: "lost" and, when asking again won't help, "refused". Both give a text.
 */
export async function listen(url, signal, receive) {
  for (let wait = 0.25; !signal.aborted; wait = Math.min(wait * 2, 4)) {
    const stalled = new AbortController();
    let problem = GONE;
    let timer;
    const expectMore = () => {
      clearTimeout(timer);
      timer = setTimeout(() => stalled.abort(), LONGEST_SILENCE_MS);
    };
    try {
      expectMore();
      const answer = await fetch(url, { signal: AbortSignal.any([signal, stalled.signal]) });
      if (!answer.ok) {
        problem = await answer.text();
        if (answer.status < 500) return receive("refused", problem);
      } else {
        for await (const messages of batches(answer.body)) {
          expectMore();
          wait = 0.25;
          for (const { event = "message", data } of messages) {
            if (data) receive(event, JSON.parse(data));
            if (event === "end") return;
          }
        }
      }
    } catch (error) {
      // Those are how fetch reports a connection that failed, or was aborted.
      if (!(error instanceof TypeError || error instanceof DOMException)) throw error;
    } finally {
      clearTimeout(timer);
    }
    if (!signal.aborted) receive("lost", problem);
    await pause(wait);
  }
}

/** For each piece that arrives, the whole messages that it completes. */
async function* batches(body) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const texts = (rest + piece.value).split("\n\n");
    rest = texts.pop();
    yield texts.map((text) => Object.fromEntries(text.split("\n").map(nameAndValue)));
  }
}

function nameAndValue(line) {
  const colon = line.indexOf(":");
  return [line.slice(0, colon), line.slice(colon + 2)];
}
