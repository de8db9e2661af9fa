"""Runs the conformance suite and judges each check. Usage: conformance.py URL SUITE_COMMAND...

The suite's own exit code is not enough: it leaves out unscored scenarios such as http-header-validation, and its list
of expected failures cannot name a scenario that skips itself, or that passes only because its fixture is missing.
"""

import json
import re
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path
from typing import Any

REVISIONS = ("2025-11-25", "2026-07-28")
# Added to each scenario. It holds for refusals too, so it is never excused.
WIRE_SCHEMA = "wire-schema-valid"

Checks = list[dict[str, Any]]


def known_scenarios(suite: list[str]) -> dict[str, list[str]]:
    """Each server scenario, with the revisions that it applies to."""
    listing = subprocess.run([*suite, "list", "--server"], check=True, capture_output=True, text=True).stdout
    return {name: revisions.split(",") for name, revisions in re.findall(r"- (\S+) \[(.*)\]", listing)}


def run(suite: list[str], url: str, revision: str) -> dict[str, Checks]:
    with tempfile.TemporaryDirectory() as folder:
        command = [*suite, "server", "--url", url, "--requirements", revision, "--output-dir", folder]
        done = subprocess.run(command, check=False, capture_output=True, text=True)
        if "=== SUMMARY ===" not in done.stdout:
            sys.exit(f"The suite did not finish:\n{done.stdout}{done.stderr}")
        return {
            re.sub(r"^server-|-\d{4}-\d\d-\d\dT.*$", "", path.parent.name): json.loads(path.read_text())
            for path in sorted(Path(folder).glob("*/checks.json"))
        }


def judge(revision: str, results: dict[str, Checks], excused: set[str]) -> list[str]:
    """Prints the counts and returns the faults."""
    faults: list[str] = []
    scenarios = scenarios_passed = passed = not_applicable = wire_passed = 0
    for scenario, checks in results.items():
        faults_before, passed_before = len(faults), passed
        for check in checks:
            name = f"{scenario}:{check['id']}"
            if check["status"] == "INFO":
                continue
            if check["id"] != WIRE_SCHEMA and (scenario in excused or name in excused):
                not_applicable += 1
            elif check["status"] != "SUCCESS":
                faults.append(f"{revision} {name} {check['status']}: {check.get('errorMessage', check['description'])}")
            elif scenario in excused:
                wire_passed += 1
            else:
                passed += 1
        if scenario in excused:
            continue
        if (len(faults), passed) == (faults_before, passed_before):
            faults.append(f"{revision} {scenario} checked nothing")
        ok = len(faults) == faults_before
        scenarios += 1
        scenarios_passed += ok
        print(f"{revision} {'ok' if ok else 'FAILED'} {scenario}: {passed - passed_before} passed")
    print(
        f"{revision}: {scenarios_passed} of {scenarios} scenarios and {passed} checks passed, {len(faults)} failed. "
        f"Not applicable: {len(results) - scenarios} scenarios ({wire_passed} wire-schema checks passed in them) "
        f"and {not_applicable} checks."
    )
    return faults


def main(url: str, *command: str) -> None:
    suite = list(command)
    groups = tomllib.loads(Path(__file__).with_name("not-applicable.toml").read_text())["group"]
    excused = {entry for group in groups for entry in group["entries"]}
    vacuous = {entry for group in groups if group.get("vacuous") for entry in group["entries"]}
    known = known_scenarios(suite)
    faults: list[str] = []
    never_run = set(known)
    not_passing = set()
    for revision in REVISIONS:
        results = run(suite, url, revision)
        faults += judge(revision, results, excused)
        faults += [
            f"{revision} {name} did not run" for name in known if revision in known[name] and name not in results
        ]
        never_run -= set(results)
        for scenario, checks in results.items():
            for check in checks:
                if check["status"] not in ("SUCCESS", "INFO"):
                    not_passing |= {scenario, f"{scenario}:{check['id']}"}
    faults += [f"{name} was neither run nor listed as not applicable" for name in sorted(never_run - excused)]
    stale = excused - not_passing - never_run - (vacuous & set(known))
    faults += [f"{name} passes or is gone: take it out of not-applicable.toml" for name in sorted(stale)]
    if faults:
        sys.exit("\n".join(f"FAILED {fault}" for fault in faults))


if __name__ == "__main__":
    main(*sys.argv[1:])
