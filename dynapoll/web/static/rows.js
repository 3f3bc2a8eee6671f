// A list of any length, of which only the rows in sight are drawn.

import { element } from "./page.js";

// As --row in style.css.
const HEIGHT = 28;
const SPARE_ROWS = 6;

export class Rows {
  #view;
  #sheet = element("div", "sheet");
  #options;
  #items = [];
  #newest = -1;
  // By index. A row outlives a redraw, or a click that straddles one would be lost.
  #drawn = new Map();
  #cursorKey = null;
  #scrolledTo = 0;
  #isFollowing;

  /**
   * `keyOf(item)` identifies an item, and `draw(row, item)` fills its row.
   * `choose(item)` is called for a click or Enter, and `move(item)` for the arrow keys.
   * With `onFollow(isFollowing)`, the list keeps its newest in sight until the user scrolls away.
   * `beforeDraw(items)` is told which are in sight. `signal` ends it all.
   */
  constructor(view, options) {
    this.#view = view;
    this.#options = options;
    this.#isFollowing = Boolean(options.onFollow);
    view.replaceChildren(this.#sheet);
    const { signal } = options;
    view.addEventListener("scroll", () => this.#onScroll(), { signal });
    view.addEventListener("keydown", (event) => this.#onKey(event), { signal });
    const sizes = new ResizeObserver(() => this.#settle());
    sizes.observe(view);
    signal?.addEventListener("abort", () => sizes.disconnect());
  }

  /** The row at the top stays there, whatever is added above it. */
  show(items, { textIfEmpty = "", newest = items.length - 1 }) {
    this.#noticeScroll();
    const top = Math.floor(this.#scrolledTo / HEIGHT);
    const anchor = this.#scrolledTo > 0 && this.#items[top];
    [this.#items, this.#newest] = [items, newest];
    this.#sheet.style.height = `${items.length * HEIGHT}px`;
    this.#view.dataset.note = items.length ? "" : textIfEmpty;
    const moved = anchor ? this.#indexOf(this.#options.keyOf(anchor)) : -1;
    if (moved >= 0) this.#scrolledTo += (moved - top) * HEIGHT;
    this.#settle();
  }

  /** Put the cursor on an item and bring it into sight, or with `null` take the cursor away. */
  point(key) {
    this.#cursorKey = key;
    const index = this.#indexOf(key);
    if (index >= 0) {
      this.#setFollowing(false);
      this.#bringIntoSight(index);
    }
    this.#settle();
  }

  follow() {
    this.#setFollowing(true);
    this.#settle();
  }

  #bringIntoSight(index) {
    const least = (index + 1) * HEIGHT - this.#view.clientHeight;
    this.#scrolledTo = Math.min(Math.max(this.#scrolledTo, least), index * HEIGHT);
  }

  #indexOf(key) {
    return key === null ? -1 : this.#items.findIndex((item) => this.#options.keyOf(item) === key);
  }

  #setFollowing(isFollowing) {
    this.#isFollowing = isFollowing && Boolean(this.#options.onFollow);
    this.#options.onFollow?.(this.#isFollowing);
  }

  #onScroll() {
    if (this.#noticeScroll()) this.#draw();
  }

  /** Whether the user has scrolled. Scrolling of our own, or by a resize, says nothing of wishes. */
  #noticeScroll() {
    const { scrollTop, scrollHeight, clientHeight } = this.#view;
    const end = scrollHeight - clientHeight;
    if (!clientHeight || Math.abs(scrollTop - Math.min(this.#scrolledTo, end)) < 1) return false;
    this.#scrolledTo = scrollTop;
    const below = this.#newest * HEIGHT - scrollTop;
    this.#setFollowing(below > -2 && below < clientHeight - HEIGHT + 2);
    return true;
  }

  #settle() {
    const view = this.#view;
    if (!view.clientHeight) return;
    if (this.#isFollowing) this.#bringIntoSight(this.#newest);
    // Setting it, even to what it is, would cut a smooth scroll short.
    if (view.scrollTop !== this.#scrolledTo) view.scrollTop = this.#scrolledTo;
    this.#scrolledTo = view.scrollTop;
    this.#draw();
  }

  #draw() {
    const { draw, keyOf, beforeDraw } = this.#options;
    const top = Math.floor(this.#scrolledTo / HEIGHT);
    const bottom = Math.ceil((this.#scrolledTo + this.#view.clientHeight) / HEIGHT);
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
    row.style.top = `${index * HEIGHT}px`;
    // The list has the focus, and a row that is a link mustn't add a stop for Tab.
    row.onmousedown = (event) => (event.preventDefault(), this.#view.focus());
    row.tabIndex = -1;
    this.#drawn.set(index, row);
    return row;
  }

  #onKey(event) {
    if (!this.#items.length || event.altKey || event.ctrlKey || event.metaKey) return;
    const cursor = this.#indexOf(this.#cursorKey);
    const at = this.#isFollowing && cursor !== this.#newest ? -1 : cursor;
    const last = this.#items.length - 1;
    const page = Math.floor(this.#view.clientHeight / HEIGHT);
    const step = { ArrowUp: -1, ArrowDown: 1, PageUp: -page, PageDown: page, Enter: 0 }[event.key];
    let index = { Home: 0, End: last }[event.key];
    if (step !== undefined) {
      const entry = this.#isFollowing ? this.#newest : Math.ceil(this.#scrolledTo / HEIGHT);
      index = Math.min(Math.max(at < 0 ? entry : at + step, 0), last);
    }
    if (index === undefined) return;
    event.preventDefault();
    this.point(this.#options.keyOf(this.#items[index]));
    if (event.key === "Enter") this.#drawn.get(index).click();
    else this.#options.move?.(this.#items[index]);
    if (event.key === "End") this.follow();
  }
}
