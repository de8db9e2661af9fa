-- The job service's tables. A released migration is never edited; later ones only add.

CREATE TABLE sites (
    id          text PRIMARY KEY,
    -- Identifies the site's storage. An executor with another is refused.
    fingerprint text NOT NULL,
    created_at  timestamptz NOT NULL DEFAULT now()
);

CREATE TABLE executors (
    id      uuid PRIMARY KEY,
    site    text NOT NULL REFERENCES sites,
    -- toolyard.v1.SiteFacts
    facts   bytea NOT NULL,
    seen_at timestamptz NOT NULL DEFAULT now()
);

CREATE TABLE workspaces (
    id         uuid PRIMARY KEY,
    owner      uuid NOT NULL,
    -- A host seat is where an owner's host_* calls run. It has its site's name.
    host_seat  boolean NOT NULL,
    name       text COLLATE "C" NOT NULL,
    profile    text NOT NULL,
    site       text NOT NULL REFERENCES sites,
    -- No foreign key: an executor's row goes when the executor does.
    executor   uuid NOT NULL,
    epoch      bigint NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    UNIQUE (owner, host_seat, name)
);
CREATE INDEX workspaces_by_executor ON workspaces (site, executor);

-- Higher than the last, and than any that a runner saw before this database was restored from a backup.
CREATE FUNCTION next_epoch(last bigint) RETURNS bigint LANGUAGE sql STABLE AS $$
    SELECT greatest(last + 1, (extract(epoch FROM now()) * 1000)::bigint)
$$;

-- Leases run on this clock, which only a job service that can reach both NATS and Postgres moves on.
CREATE TABLE lease_clock (
    only_row  boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    now_ms    bigint NOT NULL DEFAULT 0,
    ticked_at timestamptz NOT NULL DEFAULT now()
);
INSERT INTO lease_clock DEFAULT VALUES;

CREATE TABLE jobs (
    seq              bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    owner            uuid NOT NULL,
    id               text COLLATE "C" NOT NULL,
    sort             text NOT NULL CHECK (sort IN ('command', 'orchestration')),
    -- What clients see as `mode`: shell or program for a command.
    kind             text NOT NULL,
    -- The orchestration that started this job.
    parent           bigint,
    task_id          text,
    workspace        uuid REFERENCES workspaces,
    -- toolyard.v1.CommandSpec for a command.
    spec             bytea NOT NULL,
    -- The start of the command, for lists.
    title            text NOT NULL,
    resource_class   text NOT NULL,
    read_only        boolean NOT NULL,

    status           text NOT NULL CHECK (status IN (
        'queued', 'running', 'waiting', 'cancel_requested',
        'succeeded', 'failed', 'cancelled', 'timed_out', 'interrupted')),
    cancel_requested boolean NOT NULL DEFAULT false,
    -- Of the lease's holder. For a command it is the workspace's.
    epoch            bigint NOT NULL DEFAULT 0,
    lease_until_ms   bigint,
    -- The only runner store under which the command may start. Null: it may not start.
    store_id         text,
    -- toolyard.v1.Seat
    seat             bytea,
    child_pid        bigint,
    -- toolyard.v1.Outcome
    outcome          bytea,
    -- An outcome that arrived after the job had ended.
    late_outcome     bytea,

    -- For stdout and stderr: bytes written, and the stretch that fell between the log's head and its tail.
    log_bytes        bigint[] NOT NULL DEFAULT '{0,0}',
    gap_start        bigint[] NOT NULL DEFAULT '{0,0}',
    gap_end          bigint[] NOT NULL DEFAULT '{0,0}',

    created_at       timestamptz NOT NULL DEFAULT now(),
    started_at       timestamptz,
    heartbeat_at     timestamptz,
    completed_at     timestamptz,
    UNIQUE (owner, id),
    CHECK ((completed_at IS NULL) = (status IN ('queued', 'running', 'waiting', 'cancel_requested'))),
    CHECK (sort = 'orchestration' OR workspace IS NOT NULL)
) WITH (fillfactor = 80);
-- `seq > 0` always holds. It keeps these for the queries that say it: while the table is small, the planner would as
-- soon look one job up by reading all of its owner's.
CREATE INDEX jobs_newest ON jobs (owner, seq) WHERE seq > 0;
CREATE INDEX jobs_by_workspace ON jobs (workspace, seq) WHERE seq > 0;
CREATE INDEX jobs_unfinished ON jobs (owner) WHERE completed_at IS NULL;

CREATE FUNCTION refuse_reopening() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    RAISE EXCEPTION 'job % has ended, and a final state never changes', OLD.id;
END
$$;
CREATE TRIGGER final_states_stay BEFORE UPDATE ON jobs FOR EACH ROW
    WHEN (OLD.completed_at IS NOT NULL
        AND (NEW.status, NEW.outcome, NEW.completed_at) IS DISTINCT FROM (OLD.status, OLD.outcome, OLD.completed_at))
    EXECUTE FUNCTION refuse_reopening();

CREATE TABLE job_logs (
    job    bigint NOT NULL REFERENCES jobs ON DELETE CASCADE,
    owner  uuid NOT NULL,
    -- 0 is stdout, 1 is stderr.
    stream smallint NOT NULL,
    start  bigint NOT NULL,
    data   bytea NOT NULL,
    PRIMARY KEY (job, stream, start)
);
