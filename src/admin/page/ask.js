// Requests to the admin port, none of which waits for ever.

const DEADLINE_SECONDS = 5;

export const NO_ANSWER = `shuntly gave no answer within ${DEADLINE_SECONDS} seconds.`;

/**
 * @param {string} url
 * @returns {Promise<{ ok: boolean, text: string } | null>} Null if there is no answer.
 */
export async function ask(url) {
  try {
    const response = await fetch(url, { signal: AbortSignal.timeout(1000 * DEADLINE_SECONDS) });
    return { ok: response.ok, text: (await response.text()).trim() || response.statusText };
  } catch {
    return null;
  }
}
