-- The gateway's table of what workspaces can use but not read.

CREATE TABLE credentials (
    id             uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    -- It belongs to one of these two.
    principal      uuid REFERENCES principals ON DELETE CASCADE,
    role           text,
    name           text NOT NULL,
    hosts          text[] NOT NULL,
    header         text NOT NULL,
    variables      text[] NOT NULL,
    -- The key's id, a nonce and AES-256-GCM. It opens only with the holder, name, hosts and header that it was sealed with.
    sealed         bytea NOT NULL,
    -- For a GitHub account: its host, login and author.
    account        jsonb,
    -- For a token that is renewed, and the claim of the one gateway that is doing so.
    expires_at     timestamptz,
    renewing_until timestamptz,
    -- The claim then stands as a pause before the next attempt.
    renewal_failed boolean NOT NULL DEFAULT false,
    updated_at     timestamptz NOT NULL DEFAULT now(),
    CHECK ((principal IS NULL) <> (role IS NULL))
);
CREATE UNIQUE INDEX credentials_by_holder ON credentials ((coalesce(principal::text, 'role:' || role)), name);
