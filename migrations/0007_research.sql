-- What an orchestration adds to its job, and the research service's tables.

ALTER TABLE jobs
    -- A JSON object that the job's record shows under the name of its kind.
    ADD COLUMN details text,
    -- What the job's service stores for it. It counts with the log towards its owner's quota.
    ADD COLUMN kept_bytes bigint NOT NULL DEFAULT 0;

-- The key makes a run go with its job, whether retention or an erasure deletes that.
CREATE TABLE research_runs (
    job   bigint PRIMARY KEY REFERENCES jobs ON DELETE CASCADE,
    owner uuid NOT NULL,
    -- Of the lease under which it may be written.
    epoch bigint NOT NULL,
    -- toolyard.v1.ResearchState
    state bytea NOT NULL
);

CREATE TABLE research_candidates (
    job       bigint NOT NULL REFERENCES research_runs ON DELETE CASCADE,
    position  integer NOT NULL,
    owner     uuid NOT NULL,
    -- toolyard.v1.Candidate
    candidate bytea NOT NULL,
    -- These two are a source's: the 3 of s3, and the UTF-8 text that offsets count in.
    source    integer,
    text      bytea,
    PRIMARY KEY (job, position),
    UNIQUE (job, source)
);

-- Pages and robots.txt files as anyone would get them, so they have no owner. A crash may empty it.
CREATE UNLOGGED TABLE research_cache (
    -- SHA-256 of the kind and the URL.
    key      bytea PRIMARY KEY,
    value    bytea NOT NULL,
    saved_at timestamptz NOT NULL DEFAULT now()
);

-- When each origin and search provider may next be asked, by any replica.
CREATE TABLE research_turns (
    key     text COLLATE "C" PRIMARY KEY,
    next_at timestamptz NOT NULL,
    -- The end of a cool-down, and what led to it.
    cool_at timestamptz NOT NULL DEFAULT '-infinity',
    cause   text NOT NULL DEFAULT ''
);
