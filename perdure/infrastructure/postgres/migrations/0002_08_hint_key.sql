-- The key that encrypts hints, which any role can hear. Two UUIDs give 32 bytes with no extension.
ALTER TABLE perdure.meta
    ADD COLUMN hint_key bytea NOT NULL DEFAULT uuid_send(gen_random_uuid()) || uuid_send(gen_random_uuid());
