// The button that asks whether a server may be restarted. Asking costs the servers work, so nothing polls.

import { NO_ANSWER, ask } from "./ask.js";
import { find, make, pill, show } from "./dom.js";

/** @param {import("./status.js").Status} status */
export function offerRestart({ pools }) {
  find("restart-box", HTMLElement).hidden = pools.every((pool) => pool.store);
}

find("restart", HTMLButtonElement).addEventListener("click", async () => {
  show("restart-answer", make("p.quiet", "Asking…"));
  const answer = await ask("safe-to-restart");
  const verdict = answer?.ok ? pill("good", "safe to restart") : pill("bad", answer ? "not safe to restart" : "not known");
  const time = make("small", `as of ${new Date().toLocaleTimeString()}`);
  show("restart-answer", make("p", verdict, " ", time), !answer?.ok && make("pre", answer?.text ?? NO_ANSWER));
});
