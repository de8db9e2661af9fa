-- What the job service needs to know of sites that have several executors, or are restored from a backup of their own.

ALTER TABLE executors ADD COLUMN unready boolean NOT NULL DEFAULT false;

-- A site's own note of this is lost together with the storage, when an older backup of the site is restored.
ALTER TABLE workspaces ADD COLUMN has_storage boolean NOT NULL DEFAULT false;
