-- Register.put. The last look is a statement of its own, so that a resend sees the write that it waited for.
CREATE FUNCTION perdure.put_slip(
    _tenant text, _shelf text, _key text, _stamp text, _data bytea, _due float8, replacing text
) RETURNS boolean LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$ BEGIN
    PERFORM perdure.sync();
    IF replacing IS NULL THEN
        INSERT INTO perdure.slips VALUES (_tenant, _shelf, _key, _stamp, _data, _due) ON CONFLICT DO NOTHING;
    ELSE
        UPDATE perdure.slips SET stamp = _stamp, data = _data, due = _due
        WHERE tenant = _tenant AND shelf = _shelf AND key = _key AND stamp = replacing;
    END IF;
    RETURN FOUND OR EXISTS (
        SELECT FROM perdure.slips WHERE tenant = _tenant AND shelf = _shelf AND key = _key AND stamp = _stamp);
END $$;
