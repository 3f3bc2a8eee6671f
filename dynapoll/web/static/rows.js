// A list of any length, of which only the rows in sight are drawn.

import { element, recall, remember } from "./page.js";

const SPARE_ROWS = 6;

export class Rows {
  #view;
  #sheet = element("div", "sheet");
  #options;
  #items = [];
  // By index. A row outlives a redraw, or a click that straddles one would be lost.
  #drawn = new Map();
  #cursorKey = null;
  // A row's height, which the style sheet sets, and where the list is on the screen, if it is.
  #height = 1;
  #screenTop = null;
  #scrolledTo = 0;
  // How far the list has been scrolled to keep the cursor's row in sight, since it was put there.
  #nudge = 0;
  // The row that was at the top when the reader last left, until it has been loaded again.
  #place;
  #isFollowing;

  /**
   * `keyOf(item)` identifies an item, and `draw(row, item)` fills its row.
   * `choose(item)` is called for a click or Enter, and `move(item)` for the arrow keys.
   * With `onFollow()`, the list keeps its last row in sight until the user scrolls away.
   * `beforeDraw(items)` is told which are in sight. `signal` ends it all, and the next list of the
   * same `name` starts at the same place.
   */
  constructor(view, options) {
    [this.#view, this.#options] = [view, options];
    const { name, signal, onFollow } = options;
    [this.#place, this.#cursorKey] = recall(name) ?? [null, null];
    this.#isFollowing = Boolean(onFollow) && !this.#place;
    view.replaceChildren(this.#sheet);
    view.addEventListener("scroll", () => this.#noticeScroll() && this.#draw(), { signal });
    view.addEventListener("keydown", (event) => this.#onKey(event), { signal });
    const sizes = new ResizeObserver(() => (this.#noticeScroll(), this.#settle()));
    sizes.observe(view);
    const save = () => remember(name, [this.#place ?? this.#topRow(), this.#cursorKey]);
    addEventListener("pagehide", save, { signal });
    signal.addEventListener("abort", () => (save(), sizes.disconnect()));
  }

  get isFollowing() {
    return this.#isFollowing;
  }

  /** The row at the top stays there, whatever is added above it. */
  show(items, textIfEmpty = "") {
    this.#noticeScroll();
    const place = this.#place ?? (this.#scrolledTo > 0 && this.#topRow());
    this.#items = items;
    this.#sheet.style.height = `calc(${items.length} * var(--row))`;
    this.#view.dataset.note = items.length ? "" : textIfEmpty;
    const index = place ? this.#indexOf(place.key) : -1;
    if (index >= 0) [this.#scrolledTo, this.#screenTop] = [(index + place.part) * this.#height, place.screenTop];
    this.#settle();
    // Until the rows below it have been loaded too, it can't be at the top.
    if (index >= 0 && this.#scrolledTo > (index + place.part) * this.#height - 1) this.#place = null;
  }

  /** Put the cursor on an item and bring it into sight, or with `null` take the cursor away. */
  point(key) {
    const [before, isSame] = [this.#scrolledTo, key === this.#cursorKey];
    this.#cursorKey = key;
    const index = this.#indexOf(key);
    if (index >= 0) {
      this.#setFollowing(false);
      this.#bringIntoSight(index);
    }
    this.#nudge = isSame ? this.#nudge + this.#scrolledTo - before : 0;
    this.#settle();
  }

  /** For when the list gets back the room that was taken from it. */
  undoNudge() {
    this.#scrolledTo -= this.#nudge;
    this.#nudge = 0;
    this.#settle();
  }

  /** Go to where the newest is: the bottom if the list can follow, and otherwise the top. */
  toNewest() {
    this.#scrolledTo = this.#nudge = 0;
    this.#setFollowing(true);
    this.#settle();
  }

  /** The row at the top, the part of it that is scrolled away, and where that is. `null` at the newest. */
  #topRow() {
    const rows = this.#scrolledTo / this.#height;
    const item = this.#items[Math.floor(rows)];
    const isAtNewest = this.#options.onFollow ? this.#isFollowing : rows === 0;
    if (!item || isAtNewest) return null;
    return { key: this.#options.keyOf(item), part: rows % 1, screenTop: this.#screenTop };
  }

  #bringIntoSight(index) {
    const least = (index + 1) * this.#height - this.#view.clientHeight;
    this.#scrolledTo = Math.min(Math.max(this.#scrolledTo, least), index * this.#height);
  }

  #indexOf(key) {
    return key === null ? -1 : this.#items.findIndex((item) => this.#options.keyOf(item) === key);
  }

  #setFollowing(isFollowing) {
    this.#place = null;
    this.#isFollowing = isFollowing && Boolean(this.#options.onFollow);
    this.#options.onFollow?.();
  }

  /** Whether the user has scrolled. Scrolling of our own, or by a resize, says nothing of wishes. */
  #noticeScroll() {
    const { scrollTop, scrollHeight, clientHeight } = this.#view;
    const end = scrollHeight - clientHeight;
    const isAsLeft = Math.abs(scrollTop - Math.min(this.#scrolledTo, end)) < 1;
    if (!clientHeight || this.#screenTop === null || isAsLeft) return false;
    [this.#scrolledTo, this.#nudge] = [scrollTop, 0];
    this.#setFollowing(scrollTop > end - 2);
    return true;
  }

  #settle() {
    const view = this.#view;
    const screenTop = view.clientHeight ? view.getBoundingClientRect().top : null;
    const moved = screenTop - (this.#screenTop ?? screenTop);
    this.#screenTop = screenTop;
    if (screenTop === null) return;
    const height = parseFloat(getComputedStyle(view).getPropertyValue("--row"));
    // If something has appeared above the list, its rows stay where they were on the screen.
    this.#scrolledTo = this.#scrolledTo && (this.#scrolledTo * height) / this.#height + moved;
    this.#height = height;
    if (this.#isFollowing) this.#bringIntoSight(this.#items.length - 1);
    // Setting it, even to what it is, would cut a smooth scroll short.
    if (Math.abs(view.scrollTop - this.#scrolledTo) > 0.01) view.scrollTop = Math.round(this.#scrolledTo);
    this.#scrolledTo = view.scrollTop;
    this.#draw();
  }

  #draw() {
    const { draw, keyOf, beforeDraw } = this.#options;
    const top = Math.floor(this.#scrolledTo / this.#height);
    const bottom = Math.ceil((this.#scrolledTo + this.#view.clientHeight) / this.#height);
    beforeDraw?.(this.#items.slice(top, bottom));
    const first = Math.max(top - SPARE_ROWS, 0);
    const end = Math.min(bottom + SPARE_ROWS, this.#items.length);
    for (const [index, row] of this.#drawn) {
      if (index < first || index >= end) {
        row.remove();
        this.#drawn.delete(index);
      }
    }
    this.#view.removeAttribute("aria-activedescendant");
    let next = null;
    for (let index = end - 1; index >= first; index--) {
      const item = this.#items[index];
      const row = this.#drawn.get(index) ?? this.#sheet.insertBefore(this.#newRow(index), next);
      const hasCursor = keyOf(item) === this.#cursorKey;
      row.ariaSelected = hasCursor;
      row.ariaSetSize = this.#items.length;
      if (hasCursor) this.#view.setAttribute("aria-activedescendant", row.id);
      draw(row, item);
      next = row;
    }
  }

  #newRow(index) {
    const row = Object.assign(element("a", ""), {
      id: `${this.#view.id}-${index}`,
      role: "option",
      ariaPosInSet: index + 1,
      onclick: () => {
        this.point(this.#options.keyOf(this.#items[index]));
        this.#options.choose?.(this.#items[index]);
      },
    });
    row.style.top = `calc(${index} * var(--row))`;
    // The list has the focus, and a row that is a link mustn't add a stop for Tab.
    row.onmousedown = (event) => (event.preventDefault(), this.#view.focus());
    row.tabIndex = -1;
    this.#drawn.set(index, row);
    return row;
  }

  #onKey(event) {
    if (!this.#items.length || event.altKey || event.ctrlKey || event.metaKey) return;
    const cursor = this.#indexOf(this.#cursorKey);
    const last = this.#items.length - 1;
    // A cursor that is out of sight doesn't count: the keys start from what the reader can see.
    const y = cursor * this.#height - this.#scrolledTo;
    const at = y > -this.#height && y < this.#view.clientHeight ? cursor : -1;
    const page = Math.floor(this.#view.clientHeight / this.#height);
    const step = { ArrowUp: -1, ArrowDown: 1, PageUp: -page, PageDown: page, Enter: 0 }[event.key];
    let index = { Home: 0, End: last }[event.key];
    if (step !== undefined) {
      const entry = this.#isFollowing ? last : Math.ceil(this.#scrolledTo / this.#height);
      index = Math.min(Math.max(at < 0 ? entry : at + step, 0), last);
    }
    if (index === undefined) return;
    event.preventDefault();
    this.point(this.#options.keyOf(this.#items[index]));
    if (event.key === "Enter") this.#drawn.get(index).click();
    else this.#options.move?.(this.#items[index]);
    if (event.key === "End") this.#setFollowing(true);
  }
}
