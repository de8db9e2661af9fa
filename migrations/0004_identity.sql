-- The gateway's tables: principals, OAuth, API tokens and the audit trail.

CREATE TABLE principals (
    -- Derived from the issuer and the subject.
    id           uuid PRIMARY KEY,
    issuer       text NOT NULL,
    subject      text NOT NULL,
    kind         text NOT NULL CHECK (kind IN ('person', 'service', 'operator')),
    -- A verified e-mail address, 'service:NAME' and the like. Not unique: a provider can give an address to someone new.
    name         text NOT NULL,
    display_name text NOT NULL DEFAULT '',
    groups       text[] NOT NULL DEFAULT '{}',
    created_at   timestamptz NOT NULL DEFAULT now(),
    -- Null for a principal that no provider vouches for.
    logged_in_at timestamptz,
    -- When the provider said what the name and groups are, so that an older assertion does not bring back older ones.
    asserted_at  timestamptz,
    disabled_at  timestamptz
);

CREATE TABLE clients (
    -- Random for a registered client; the URL for one that has a metadata document.
    id          text PRIMARY KEY,
    metadata    jsonb NOT NULL,
    secret_hash bytea,
    -- When the document was last read, and last asked for. Null for a registered client.
    fetched_at  timestamptz,
    checked_at  timestamptz,
    -- Where it was registered from.
    address     text,
    -- Someone has signed in through it.
    known       boolean NOT NULL DEFAULT false,
    used_at     timestamptz NOT NULL DEFAULT now()
);

-- What one principal allowed one client, or an API token.
CREATE TABLE grants (
    id          uuid PRIMARY KEY,
    principal   uuid NOT NULL REFERENCES principals ON DELETE CASCADE,
    -- Null for an API token.
    client      text REFERENCES clients,
    -- The client's name, or what the token is for.
    label       text NOT NULL,
    scopes      text[] NOT NULL,
    -- The authorisation request.
    request     jsonb,
    -- The base URL and the mode of sign-in. Under others the grant is void.
    audience    text,
    mode        text,
    -- The code was exchanged with a signed assertion, so a refresh needs one too.
    uses_key    boolean NOT NULL DEFAULT false,
    -- Counts refreshes. A refresh token of an earlier generation has been replaced.
    generation  bigint NOT NULL DEFAULT 0,
    rotated_at  timestamptz,
    created_at  timestamptz NOT NULL DEFAULT now(),
    expires_at  timestamptz
);
CREATE INDEX grants_by_principal ON grants (principal);
CREATE INDEX grants_by_client ON grants (client);

CREATE TABLE secrets (
    -- SHA-256. Every secret is random, so a slow hash would add nothing.
    hash       bytea PRIMARY KEY,
    grant_id   uuid NOT NULL REFERENCES grants ON DELETE CASCADE,
    kind       text NOT NULL CHECK (kind IN ('consent', 'code', 'access', 'refresh', 'api')),
    generation bigint NOT NULL DEFAULT 0,
    -- Null: the grant's.
    scopes     text[],
    expires_at timestamptz
);
CREATE INDEX secrets_by_grant ON secrets (grant_id);

-- The ids of client assertions, each of which works once.
CREATE TABLE spent_assertions (
    hash       bytea PRIMARY KEY,
    expires_at timestamptz NOT NULL
);

-- They sign a sign-in that is under way at the provider. Nothing signed with one gives access.
CREATE TABLE signing_keys (
    id         bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    secret     text NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    retired_at timestamptz
);

-- Goes up whenever access is taken away. Gateways watch it, and then forget the tokens that they have checked.
CREATE TABLE revocations (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    count    bigint NOT NULL DEFAULT 0
);
INSERT INTO revocations DEFAULT VALUES;

CREATE FUNCTION count_revocation() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    UPDATE revocations SET count = next_epoch(count);
    RETURN NULL;
END
$$;
-- Deferred, so that this one row is the last that any transaction locks.
CREATE CONSTRAINT TRIGGER token_revoked AFTER DELETE ON secrets DEFERRABLE INITIALLY DEFERRED FOR EACH ROW
    WHEN (OLD.kind IN ('access', 'api') AND coalesce(OLD.expires_at > now(), true))
    EXECUTE FUNCTION count_revocation();
CREATE CONSTRAINT TRIGGER principal_changed AFTER UPDATE ON principals DEFERRABLE INITIALLY DEFERRED FOR EACH ROW
    WHEN ((OLD.name, OLD.groups, OLD.disabled_at) IS DISTINCT FROM (NEW.name, NEW.groups, NEW.disabled_at))
    EXECUTE FUNCTION count_revocation();
CREATE CONSTRAINT TRIGGER principal_deleted AFTER DELETE ON principals DEFERRABLE INITIALLY DEFERRED FOR EACH ROW
    EXECUTE FUNCTION count_revocation();

-- No foreign keys: an entry outlives its principal and its client.
CREATE TABLE audit (
    at          timestamptz NOT NULL,
    id          uuid NOT NULL,
    -- call, refusal, login or admin.
    kind        text NOT NULL,
    principal   uuid,
    name        text,
    client      text,
    client_name text,
    address     text,
    -- The tool, the route or the operator's command.
    tool        text NOT NULL,
    workspace   text,
    job         text,
    -- JSON as text, because jsonb cannot hold every JSON string.
    arguments   text,
    outcome     text NOT NULL,
    detail      text,
    duration_ms double precision,
    PRIMARY KEY (at, id)
);
