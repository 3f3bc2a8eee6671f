// What both views need: elements, the address, and the spelling of times.

/** Matches each string in JSON text. */
export const STRINGS = /"[^"\\]*(?:\\.[^"\\]*)*"/g;

export const byId = (id) => document.getElementById(id);

/** Strings among the children become text, never markup. */
export function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

/** Text that loses its middle if it doesn't fit, since ids tend to differ at the end. */
export function idElement(className, id) {
  // The end is up to 12 characters. It doesn't start beside a space, which wouldn't be drawn.
  const split = id.match(/(?<=.{7}\S)[^\s\p{M}].{0,11}$/su)?.index ?? id.length;
  const parts = [element("span", "", id.slice(0, split)), element("span", "end", id.slice(split))];
  return element("span", `id ${className}`, ...parts);
}

/** Leaves text that is right alone, so that it stays selected and isn't announced again. */
export function setText(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text;
}

export const readAddress = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

export const addressOf = (fields) =>
  `#${new URLSearchParams(Object.entries(fields).filter(([, value]) => value))}`;

/** For a reload. It adds no step for Back. */
export const keepInAddress = (fields) => history.replaceState(null, "", addressOf(fields));

/** What this tab keeps across a reload. */
export const remember = (name, value) => sessionStorage.setItem(name, JSON.stringify(value));
export const recall = (name) => JSON.parse(sessionStorage.getItem(name));

export const pause = (seconds) => new Promise((resolve) => setTimeout(resolve, seconds * 1000));

export const compare = (one, other) => (one < other ? -1 : one > other ? 1 : 0);

const monthFormat = new Intl.DateTimeFormat(undefined, { month: "short" });
const MONTH = Array.from({ length: 12 }, (_, month) => monthFormat.format(new Date(2000, month)));
const MONTH_WORDS = MONTH.map((month) => month.toLowerCase().replace(/\.$/, ""));

/**
 * A test for text that has every word of the filter, in any letter case.
 *
 * "2 Jan" mustn't match all of January 2026. So of the numbers on either side of a month, one must
 * be found whole, and next to a word that it was typed next to. `dateWords` has both orders.
 */
export function hasWords(filter) {
  const words = filter.toLowerCase().trim().split(/\s+/);
  const days = [];
  words.forEach((word, month) => {
    if (!MONTH_WORDS.includes(word.replace(/[.,]$/, ""))) return;
    words[month] = word.replace(/[.,]$/, "");
    const numbers = [month - 1, month + 1].filter((at) => /^\d\d?[.,]?$/.test(words[at]));
    const typed = numbers.flatMap((at) => pairsAround(words, at));
    for (const at of numbers) words[at] = `${parseInt(words[at])}`;
    const pairs = [...typed, ...numbers.flatMap((at) => pairsAround(words, at))];
    if (pairs.length) days.push(new RegExp(`(?<!\\d)(?:${pairs.join("|")})(?!\\d)`));
  });
  return (lowerCase) =>
    words.every((word) => lowerCase.includes(word)) && days.every((day) => day.test(lowerCase));
}

/** Patterns for a word with the one before it, and with the one after it. */
function pairsAround(words, at) {
  return [[words[at - 1], words[at]], [words[at], words[at + 1]]]
    .filter((pair) => pair.every(Boolean))
    .map((pair) => pair.join(" ").replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"));
}

export function countOf(shown, all) {
  return shown === all ? all.toLocaleString() : `${shown.toLocaleString()} of ${all.toLocaleString()}`;
}

export function duration(seconds) {
  if (seconds < 0.9995) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 59.95) return `${seconds.toFixed(1)} s`;
  const whole = Math.round(seconds);
  if (whole < 3600) return `${Math.floor(whole / 60)} min ${whole % 60} s`;
  if (whole < 86400) return `${Math.floor(whole / 3600)} h ${Math.floor(whole / 60) % 60} min`;
  return `${Math.floor(whole / 86400)} d ${Math.floor(whole / 3600) % 24} h`;
}

/** How long a workflow took or, if it is running, has taken by `now`. */
export function lasted(start, end, now) {
  const seconds = Math.max(end, now ?? end) - start;
  return start && end && seconds > 0 ? duration(seconds) : "";
}

const timeOfDay = { hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23" };
const formatter = (options) => {
  const format = new Intl.DateTimeFormat(undefined, { ...timeOfDay, ...options });
  return (seconds) => format.format(Math.round(seconds * 1000));
};
export const clockTime = formatter({ fractionalSecondDigits: 3 });
export const dateAndTime = formatter({ year: "numeric", month: "short", day: "numeric" });
// Swedish dates are written as in ISO 8601.
const isoDate = new Intl.DateTimeFormat("sv");

/**
 * For a filter: a time's date as the page shows it, as 2026-01-31, and its day in both orders.
 * Each has a line, or "exit code 1" and then "Dec 28" would be found by "1 Dec".
 */
export function dateWords(at) {
  if (at === null) return "";
  const date = new Date(Math.round(at * 1000));
  const [day, month] = [date.getDate(), MONTH_WORDS[date.getMonth()]];
  return `\n${dateAndTime(at)}\n${isoDate.format(date)}\n${day} ${month}\n${month} ${day}\n`;
}
