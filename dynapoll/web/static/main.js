// Shows the view that the address names: the list, or `#workflow=ID`.

import { byId, readAddress } from "./page.js";
import * as list from "./list.js";
import * as workflow from "./workflow.js";

let leaving = new AbortController();

function route() {
  leaving.abort();
  leaving = new AbortController();
  const address = readAddress();
  const isList = !address.workflow;
  byId("list-view").hidden = !isList;
  byId("workflow-view").hidden = isList;
  (isList ? list : workflow).open(address, leaving.signal);
}

addEventListener("hashchange", route);
addEventListener("keydown", (event) => {
  const filter = document.querySelector("main:not([hidden]) [type=search]");
  const isInFilter = event.target === filter;
  if (isInFilter ? ["ArrowDown", "Enter"].includes(event.key) : event.key === "/") {
    event.preventDefault();
    (isInFilter ? filter.closest(".panel").querySelector(".rows") : filter).focus();
  }
});
route();
