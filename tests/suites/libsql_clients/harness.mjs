// What the JavaScript programs share. Each step's result, or its error, is recorded under the step's name.
import { writeFileSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { inspect } from "node:util";
import { createClient } from "@libsql/client";

export const { urls, token, victim } = JSON.parse(process.env.SUITE_TARGET);
const results = {};
const WHOLE = { depth: null, maxArrayLength: null, maxStringLength: null, breakLength: Infinity, compact: true };

export const connect = (node = 0, options = {}) => createClient({ url: urls[node], authToken: token, ...options });

// A file's errors have the extended code beside the primary one, and the protocol has room for only one.
export const codeOf = (error) => (error.code ?? error.cause?.code ?? error.name).replace(/^(SQLITE_[A-Z]+)_.*/, "$1");

export const outcome = (promise) => promise.catch((error) => `error ${codeOf(error)}`);

export async function step(name, work) {
  const result = await work().catch((error) => {
    console.log(name, error);
    return `unexpected ${error}`;
  });
  results[name] = typeof result === "string" ? result : inspect(result, WHOLE);
}

export async function retrying(work) {
  for (let tries = 1; ; tries++) {
    try {
      return await work();
    } catch (error) {
      if (codeOf(error) !== "SQLITE_BUSY" || tries === 200) throw error;
      await sleep(Math.random() * 10 * Math.min(tries, 20));
    }
  }
}

export const finish = () => writeFileSync(process.env.SUITE_OUTCOMES, JSON.stringify(results, null, 1));
