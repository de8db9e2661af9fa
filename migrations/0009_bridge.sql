-- The bridge's tables, and the commits that the repos service keeps for it.

-- A commit that is on no remote: a pack of what it adds to its parent, in parts.
CREATE TABLE kept_commits (
    job    bigint NOT NULL REFERENCES jobs ON DELETE CASCADE,
    commit text COLLATE "C" NOT NULL,
    part   integer NOT NULL,
    parent text NOT NULL,
    data   bytea NOT NULL,
    PRIMARY KEY (job, commit, part)
);

CREATE TABLE bridge_installation (
    only_row      boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    tag           text NOT NULL DEFAULT 'DB-' || upper(right(gen_random_uuid()::text, 12)),
    -- Of the Ed25519 key that signs leases. The first bridge to start makes it.
    seed          bytea,
    paused        boolean NOT NULL DEFAULT false,
    next_write_at timestamptz NOT NULL DEFAULT now()
);
INSERT INTO bridge_installation DEFAULT VALUES;

-- One of GitHub's rate limits, as it last told it.
CREATE TABLE bridge_limits (
    name          text PRIMARY KEY,
    quota         bigint NOT NULL DEFAULT 0,
    remaining     bigint NOT NULL DEFAULT 0,
    resets_at     timestamptz NOT NULL DEFAULT now(),
    blocked_until timestamptz NOT NULL DEFAULT now()
);

CREATE TABLE bridge_queues (
    queue        text PRIMARY KEY,
    -- A digest of the settings under which the next two were found. Under others they count for nothing.
    policy       text NOT NULL DEFAULT '',
    etag         text,
    -- Every issue that was updated before this has been seen.
    seen_until   timestamptz,
    next_poll_at timestamptz NOT NULL DEFAULT now(),
    polled_at    timestamptz,
    error        text
);

CREATE TABLE bridge_issues (
    queue text NOT NULL,
    issue bigint NOT NULL,
    -- A digest of the issue as it was when it was last dealt with.
    mark  text NOT NULL,
    PRIMARY KEY (queue, issue)
);

-- A row stays for good, so that a finished revision never runs again.
CREATE TABLE bridge_runs (
    -- Names its jobs.
    id          uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    queue       text NOT NULL,
    issue       bigint NOT NULL,
    revision    text NOT NULL,
    -- The issue's body, until the run has ended.
    body        bytea NOT NULL,
    -- Its author, and then its editors.
    actors      bigint[] NOT NULL,
    opened_at   timestamptz NOT NULL,
    phase       text NOT NULL DEFAULT 'queued' CHECK (phase IN ('queued', 'active', 'parked', 'ended')),
    -- JSON.
    state       text NOT NULL DEFAULT '{}',
    -- How many jobs it has had before this one.
    attempt     integer NOT NULL DEFAULT 0,
    job_id      text,
    -- Of the job's lease under which the state may be written.
    epoch       bigint NOT NULL DEFAULT 0,
    stop        text CHECK (stop IN ('cancelled', 'lost', 'fenced')),
    wake_at     timestamptz,
    -- A signal or a stop has come since its job was last taken.
    has_news    boolean NOT NULL DEFAULT false,
    holds_place boolean NOT NULL DEFAULT false,
    -- Of the signed lease between installations.
    lease_until timestamptz,
    renew_at    timestamptz,
    changed_at  timestamptz NOT NULL DEFAULT now(),
    UNIQUE (queue, issue, revision)
);
CREATE INDEX bridge_runs_open ON bridge_runs (phase, opened_at) WHERE phase <> 'ended';
CREATE INDEX bridge_runs_by_change ON bridge_runs (changed_at);

-- Feedback and decisions, as they were when their provenance was checked.
CREATE TABLE bridge_signals (
    run     uuid NOT NULL REFERENCES bridge_runs ON DELETE CASCADE,
    comment bigint NOT NULL,
    actors  bigint[] NOT NULL,
    -- JSON.
    signal  text NOT NULL,
    PRIMARY KEY (run, comment)
);

-- Each comment that the bridge keeps. The row is written before the comment is.
CREATE TABLE bridge_comments (
    queue    text NOT NULL,
    issue    bigint NOT NULL,
    name     text NOT NULL,
    -- In the comment, so that it is found again if the reply is lost. Nobody can know it earlier.
    effect   text NOT NULL,
    attempts integer NOT NULL DEFAULT 0,
    comment  bigint,
    PRIMARY KEY (queue, issue, name)
);
