-- Sandboxes that belong to a job, and the repos service's tables.

ALTER TABLE workspaces
    -- The orchestration that it goes with. No foreign key: the row stays for the commands that ran in it.
    ADD COLUMN job bigint,
    ADD COLUMN cut_off boolean NOT NULL DEFAULT false;
CREATE UNIQUE INDEX workspaces_of_jobs ON workspaces (job) WHERE job IS NOT NULL AND deleted_at IS NULL;

-- A delegation, or a run of checks.
CREATE TABLE repo_tasks (
    job          bigint PRIMARY KEY REFERENCES jobs ON DELETE CASCADE,
    job_id       text NOT NULL,
    owner        uuid NOT NULL,
    -- The end of a delegation's branch.
    id           text COLLATE "C" NOT NULL UNIQUE,
    -- Null for checks.
    model        text,
    repository   text NOT NULL,
    -- Of the lease under which it may be written.
    epoch        bigint NOT NULL DEFAULT 0,
    -- queued, backend, prepare, running, seal or ended. From backend to running it has one of its model's places.
    phase        text NOT NULL DEFAULT 'queued',
    -- toolyard.v1.TaskState
    state        bytea NOT NULL DEFAULT '',
    -- What the model gateway admits: SHA-256 of the token, from that sandbox at that site.
    token_hash   bytea UNIQUE,
    site         text,
    sandbox      text,
    budget       bigint NOT NULL DEFAULT 0,
    -- 'task' or 'owner', once a request has been refused for that budget.
    spent_budget text,
    created_at   timestamptz NOT NULL DEFAULT now(),
    seen_at      timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX repo_tasks_open ON repo_tasks (model) WHERE phase <> 'ended';

-- No foreign key: deleting a task gives its owner no tokens back. Rows go by age.
CREATE TABLE model_requests (
    id          bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    task        text COLLATE "C" NOT NULL,
    owner       uuid NOT NULL,
    -- The most that it can cost, which counts until it is settled or its service has been silent past held_until.
    reserved    bigint NOT NULL,
    held_until  timestamptz,
    -- With the two kinds of cache tokens.
    input       bigint NOT NULL,
    cache_read  bigint NOT NULL DEFAULT 0,
    cache_write bigint NOT NULL DEFAULT 0,
    output      bigint NOT NULL DEFAULT 0,
    -- The provider has not given its final count.
    estimated   boolean NOT NULL DEFAULT true,
    -- Against the budgets. An agent that hangs up before the count must gain nothing by it.
    charged     bigint GENERATED ALWAYS AS (greatest(input + output, CASE WHEN estimated THEN reserved END)) STORED,
    error       text,
    created_at  timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX model_requests_by_task ON model_requests (task);
CREATE INDEX model_requests_by_owner ON model_requests (owner, created_at);

-- One round trip, since a model's first byte waits for it. The verdict is granted, wait (for requests in progress),
-- task or owner (that budget is spent), or unknown (the token).
CREATE FUNCTION reserve_tokens(
    token bytea, from_site text, from_sandbox text, most_input bigint, likely_input bigint, least_output bigint,
    wanted_output bigint, daily_budget bigint, hold interval,
    OUT verdict text, OUT model text, OUT request bigint, OUT max_output bigint
) LANGUAGE plpgsql AS $$
DECLARE
    asker repo_tasks;
    of_task record;
    of_owner record;
    room bigint;
BEGIN
    SELECT * INTO asker FROM repo_tasks WHERE token_hash = token AND site = from_site AND sandbox = from_sandbox;
    IF NOT FOUND THEN
        verdict := 'unknown';
        RETURN;
    END IF;
    model := asker.model;
    PERFORM set_config('synchronous_commit', 'off', true), pg_advisory_xact_lock(9001, hashtext(asker.owner::text));
    SELECT asker.budget - coalesce(sum(charged) FILTER (WHERE held_until > now() IS NOT TRUE), 0) AS unspent,
           coalesce(sum(reserved) FILTER (WHERE held_until > now()), 0) AS held
        INTO of_task FROM model_requests WHERE task = asker.id;
    SELECT daily_budget - coalesce(sum(charged) FILTER (WHERE held_until > now() IS NOT TRUE), 0) AS unspent,
           coalesce(sum(reserved) FILTER (WHERE held_until > now()), 0) AS held
        INTO of_owner FROM model_requests WHERE owner = asker.owner AND created_at > now() - interval '1 day';
    room := least(of_task.unspent - of_task.held, of_owner.unspent - of_owner.held) - most_input;
    IF least(of_task.unspent, of_owner.unspent) < most_input + least_output THEN
        verdict := CASE WHEN of_task.unspent <= of_owner.unspent THEN 'task' ELSE 'owner' END;
        UPDATE repo_tasks SET spent_budget = verdict WHERE job = asker.job;
    ELSIF room < least(wanted_output, least(of_task.unspent, of_owner.unspent) - most_input) THEN
        verdict := 'wait';
    ELSE
        verdict := 'granted';
        max_output := least(wanted_output, room);
        INSERT INTO model_requests (task, owner, reserved, held_until, input)
            VALUES (asker.id, asker.owner, most_input + max_output, now() + hold, likely_input) RETURNING id INTO request;
    END IF;
END
$$;

CREATE TABLE passed_checks (
    owner  uuid NOT NULL,
    -- SHA-256 of the commit, the command, the image and the environment.
    key    bytea NOT NULL,
    job    bigint NOT NULL REFERENCES jobs ON DELETE CASCADE,
    -- The result's fields, in JSON.
    result text NOT NULL,
    PRIMARY KEY (owner, key)
);
CREATE INDEX passed_checks_by_job ON passed_checks (job);
