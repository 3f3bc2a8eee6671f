SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;
SET default_tablespace = '';
SET default_table_access_method = heap;
CREATE TABLE public.dynapoll_mirrors (
    name text NOT NULL,
    version integer NOT NULL,
    copy_of text NOT NULL,
    writer text NOT NULL,
    checkpoint text,
    is_backfilling boolean NOT NULL,
    complete_through double precision
);
CREATE TABLE public.workflow_events (
    partition_key text NOT NULL,
    sort_key numeric,
    item jsonb NOT NULL,
    generation bigint NOT NULL,
    key_hash bytea NOT NULL,
    CONSTRAINT made_by_dynapoll_mirror CHECK ((generation >= 0))
);
INSERT INTO public.dynapoll_mirrors VALUES ('workflow_events', 1, 'arn:aws:dynamodb:us-east-1:123456789012:table/workflow-events, keyed by workflow_id (S) and timestamp (N)', '4791217a3c15bce5', '{"format":"dynapoll-checkpoint","version":3,"of":{"stream of":"workflow-events"},"state":{"stream":"arn:aws:dynamodb:us-east-1:123456789012:table/workflow-events/stream/2027-01-15T08:00:00.000","since":1800003595,"listed_at":1800003602.0,"handled_through":null,"shards":{"shardId-000999999999999999999947-0a1b2c3d":{"parent":null,"through":1800003596,"after":"1000000000000000000234","flags":["begun"]},"shardId-000999999999999999999954-0a1b2c3d":{"parent":null,"through":1800003596,"after":"1000000000000000000227","flags":["begun"]}},"backfill":{"after":[{"S":"wf"},{"N":"12"}],"early":[]},"generation":1800003601,"owes_on_backfilled":true,"ahead":{}}}', true, 1798566016.4435222);
INSERT INTO public.workflow_events VALUES ('wf', 3, '{"note": "Zoë''s", "price": 0.1, "revision": 0, "timestamp": 3, "workflow_id": "wf"}', 1800003601, '\xb422eebc49c38ecd12c20e63f18e6b360038f2397b4d86ea5b0d3656ebc9daed');
INSERT INTO public.workflow_events VALUES ('wf', 16, '{"note": "Zoë''s", "price": 0.1, "revision": 0, "timestamp": 16, "workflow_id": "wf"}', 1800003601, '\x646860ca1a3e5120fe2514c543693ed5e69553130350e4012a5b28acdaa491c8');
INSERT INTO public.workflow_events VALUES ('wf', 29, '{"note": "Zoë''s", "price": 0.1, "revision": 0, "timestamp": 29, "workflow_id": "wf"}', 1800003601, '\xa0522222dc8d9048b39f319eb1933ea01ca045f765d6e5fd3eaf6f87eb5316c9');
INSERT INTO public.workflow_events VALUES ('wf', 32, '{"note": "Zoë''s", "price": 0.1, "revision": 0, "timestamp": 32, "workflow_id": "wf"}', 1800003601, '\x426919f33d5eff4f6792778ff90925c83e690fbc8073e0b3331fe248e9376c3d');
INSERT INTO public.workflow_events VALUES ('wf', 20, '{"note": "Zoë''s", "price": 0.1, "revision": 0, "timestamp": 20, "workflow_id": "wf"}', 1800003601, '\xd36dfab3d96d69c8abe11790d04672395257995241bc517e433aba0bd0133906');
INSERT INTO public.workflow_events VALUES ('wf', 22, '{"note": "Zoë''s", "price": 0.1, "revision": 0, "timestamp": 22, "workflow_id": "wf"}', 1800003601, '\xe4c19a3126acd5a98d95969288f8d1f3032206be0ff903c870c3644cbb61c543');
INSERT INTO public.workflow_events VALUES ('wf', 8, '{"note": "Zoë''s", "price": 0.1, "revision": 0, "timestamp": 8, "workflow_id": "wf"}', 1800003601, '\xa1f685fbb0904c9355c2dd0302c428366a70e1783b977fc5e774d701851455c4');
INSERT INTO public.workflow_events VALUES ('wf', 30, '{"note": "Zoë''s", "price": 0.1, "revision": 0, "timestamp": 30, "workflow_id": "wf"}', 1800003601, '\x504cd8d391073ab7d4004ce380a1cf3d6f41931c2bcaa7c2e9e179738abd5e51');
INSERT INTO public.workflow_events VALUES ('wf', 1, '{"note": "Zoë''s", "price": 0.1, "revision": 0, "timestamp": 1, "workflow_id": "wf"}', 1800003601, '\x6e00ee568d18fd45697ae21e2610fc0e29c8830c6058d21dd8d9f9a6a25e40d7');
INSERT INTO public.workflow_events VALUES ('wf', 14, '{"note": "Zoë''s", "price": 0.1, "revision": 0, "timestamp": 14, "workflow_id": "wf"}', 1800003601, '\xfb47c864722dbdc6946bb99d0f5ae28141dbfc4e3d5c2fa1691ac26387a5166d');
INSERT INTO public.workflow_events VALUES ('wf', 39, '{"note": "Zoë''s", "price": 0.1, "revision": 0, "timestamp": 39, "workflow_id": "wf"}', 1800003601, '\x6576b753fd36a6d51aea693f0e7aab6b5a4543bd6263dd0c36bced79894ccf33');
INSERT INTO public.workflow_events VALUES ('wf', 5, '{"note": "Zoë''s", "price": 0.1, "revision": 0, "timestamp": 5, "workflow_id": "wf"}', 1800003601, '\xc266f78958a6df57ef9c3a9a5988d6677ed370e440065fef95ac73b239b540b3');
INSERT INTO public.workflow_events VALUES ('wf', 10, '{"note": "Zoë''s", "price": 0.1, "revision": 0, "timestamp": 10, "workflow_id": "wf"}', 1800003601, '\x96109be0b2b5967e389fc706238afcb2e634d70c46dd54f0b169cea1b6288407');
INSERT INTO public.workflow_events VALUES ('wf', 26, '{"note": "Zoë''s", "price": 0.1, "revision": 0, "timestamp": 26, "workflow_id": "wf"}', 1800003601, '\xc37300fd1cc9ecb65789392bd01715e77068767c4f9598099f43ba481e47c179');
INSERT INTO public.workflow_events VALUES ('wf', 19, '{"note": "Zoë''s", "price": 0.1, "revision": 0, "timestamp": 19, "workflow_id": "wf"}', 1800003601, '\xa70dc71a3e808c3518d8b29aa145008eaed166d70410be4244b0a6d7b89f4e2a');
INSERT INTO public.workflow_events VALUES ('wf', 34, '{"note": "Zoë''s", "price": 0.1, "revision": 0, "timestamp": 34, "workflow_id": "wf"}', 1800003601, '\x5dc3663c6848c23a415941475718aad1c3cd7754b4f5b306c4455e436c631d29');
INSERT INTO public.workflow_events VALUES ('wf', 36, '{"note": "Zoë''s", "price": 0.1, "revision": 0, "timestamp": 36, "workflow_id": "wf"}', 1800003601, '\x528ee694fe5523376f259f789224d25c9ee447876b9c5752c50dfe721fb04ed1');
INSERT INTO public.workflow_events VALUES ('wf', 24, '{"note": "Zoë''s", "price": 0.1, "revision": 0, "timestamp": 24, "workflow_id": "wf"}', 1800003601, '\x5bd00cd5d2a6a9b2986e38d3ff2f2309c523d4734cadd9d1f264077444c2b956');
INSERT INTO public.workflow_events VALUES ('wf', 7, '{"note": "Zoë''s", "price": 0.1, "revision": 0, "timestamp": 7, "workflow_id": "wf"}', 1800003601, '\xc07cff9f50e791ea34cf3659acee9d336c050e1cd338654cdb47a597206316dd');
INSERT INTO public.workflow_events VALUES ('wf', 12, '{"note": "Zoë''s", "price": 0.1, "revision": 0, "timestamp": 12, "workflow_id": "wf"}', 1800003601, '\xa1abd628334b020e66789df957fcf8d569e74cac62c7355c835db653e7ea51af');
ALTER TABLE ONLY public.dynapoll_mirrors
    ADD CONSTRAINT dynapoll_mirrors_pkey PRIMARY KEY (name);
ALTER TABLE ONLY public.workflow_events
    ADD CONSTRAINT workflow_events_pkey PRIMARY KEY (key_hash);
CREATE INDEX workflow_events_partition_key_idx ON public.workflow_events USING spgist (partition_key);
CREATE INDEX workflow_events_sort_key_idx ON public.workflow_events USING btree (sort_key);
