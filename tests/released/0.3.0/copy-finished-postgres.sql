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
INSERT INTO public.dynapoll_mirrors VALUES ('workflow_events', 1, 'arn:aws:dynamodb:us-east-1:123456789012:table/workflow-events, keyed by workflow_id (S) and timestamp (N)', 'dee2aced9465f4ff', '{"format":"dynapoll-checkpoint","version":1,"of":{"stream of":"workflow-events"},"state":{"stream":"arn:aws:dynamodb:us-east-1:123456789012:table/workflow-events/stream/2027-01-15T08:00:00.000","since":1800003594.0,"listed_at":1800003723.0,"handled_through":1800003718.0,"shards":{"shardId-000999999999999999999947-0a1b2c3d":{"parent":null,"through":1800003662.0,"after":"1000000000000000000255","flags":["begun"]},"shardId-000999999999999999999954-0a1b2c3d":{"parent":null,"through":1800003662.0,"after":"1000000000000000000262","flags":["begun"]}},"backfill":null,"generation":1800003600,"owes_on_backfilled":null,"ahead":{}}}', false, 1798566012.6896796);
INSERT INTO public.workflow_events VALUES ('wf', 3, '{"note": "Zoë''s", "price": 0.1, "revision": 0, "timestamp": 3, "workflow_id": "wf"}', 1800003600, '\xb422eebc49c38ecd12c20e63f18e6b360038f2397b4d86ea5b0d3656ebc9daed');
INSERT INTO public.workflow_events VALUES ('wf', 16, '{"note": "Zoë''s", "price": 0.1, "revision": 0, "timestamp": 16, "workflow_id": "wf"}', 1800003600, '\x646860ca1a3e5120fe2514c543693ed5e69553130350e4012a5b28acdaa491c8');
INSERT INTO public.workflow_events VALUES ('wf', 29, '{"note": "Zoë''s", "price": 0.1, "revision": 0, "timestamp": 29, "workflow_id": "wf"}', 1800003600, '\xa0522222dc8d9048b39f319eb1933ea01ca045f765d6e5fd3eaf6f87eb5316c9');
INSERT INTO public.workflow_events VALUES ('wf', 32, '{"note": "Zoë''s", "price": 0.1, "revision": 0, "timestamp": 32, "workflow_id": "wf"}', 1800003600, '\x426919f33d5eff4f6792778ff90925c83e690fbc8073e0b3331fe248e9376c3d');
INSERT INTO public.workflow_events VALUES ('wf', 20, '{"note": "Zoë''s", "price": 0.1, "revision": 0, "timestamp": 20, "workflow_id": "wf"}', 1800003600, '\xd36dfab3d96d69c8abe11790d04672395257995241bc517e433aba0bd0133906');
INSERT INTO public.workflow_events VALUES ('wf', 22, '{"note": "Zoë''s", "price": 0.1, "revision": 0, "timestamp": 22, "workflow_id": "wf"}', 1800003600, '\xe4c19a3126acd5a98d95969288f8d1f3032206be0ff903c870c3644cbb61c543');
INSERT INTO public.workflow_events VALUES ('wf', 8, '{"note": "Zoë''s", "price": 0.1, "revision": 0, "timestamp": 8, "workflow_id": "wf"}', 1800003600, '\xa1f685fbb0904c9355c2dd0302c428366a70e1783b977fc5e774d701851455c4');
INSERT INTO public.workflow_events VALUES ('wf', 30, '{"note": "Zoë''s", "price": 0.1, "revision": 0, "timestamp": 30, "workflow_id": "wf"}', 1800003600, '\x504cd8d391073ab7d4004ce380a1cf3d6f41931c2bcaa7c2e9e179738abd5e51');
INSERT INTO public.workflow_events VALUES ('wf', 14, '{"note": "Zoë''s", "price": 0.1, "revision": 0, "timestamp": 14, "workflow_id": "wf"}', 1800003600, '\xfb47c864722dbdc6946bb99d0f5ae28141dbfc4e3d5c2fa1691ac26387a5166d');
INSERT INTO public.workflow_events VALUES ('wf', 39, '{"note": "Zoë''s", "price": 0.1, "revision": 0, "timestamp": 39, "workflow_id": "wf"}', 1800003600, '\x6576b753fd36a6d51aea693f0e7aab6b5a4543bd6263dd0c36bced79894ccf33');
INSERT INTO public.workflow_events VALUES ('wf', 5, '{"note": "Zoë''s", "price": 0.1, "revision": 0, "timestamp": 5, "workflow_id": "wf"}', 1800003600, '\xc266f78958a6df57ef9c3a9a5988d6677ed370e440065fef95ac73b239b540b3');
INSERT INTO public.workflow_events VALUES ('wf', 10, '{"note": "Zoë''s", "price": 0.1, "revision": 0, "timestamp": 10, "workflow_id": "wf"}', 1800003600, '\x96109be0b2b5967e389fc706238afcb2e634d70c46dd54f0b169cea1b6288407');
INSERT INTO public.workflow_events VALUES ('wf', 26, '{"note": "Zoë''s", "price": 0.1, "revision": 0, "timestamp": 26, "workflow_id": "wf"}', 1800003600, '\xc37300fd1cc9ecb65789392bd01715e77068767c4f9598099f43ba481e47c179');
INSERT INTO public.workflow_events VALUES ('wf', 19, '{"note": "Zoë''s", "price": 0.1, "revision": 0, "timestamp": 19, "workflow_id": "wf"}', 1800003600, '\xa70dc71a3e808c3518d8b29aa145008eaed166d70410be4244b0a6d7b89f4e2a');
INSERT INTO public.workflow_events VALUES ('wf', 34, '{"note": "Zoë''s", "price": 0.1, "revision": 0, "timestamp": 34, "workflow_id": "wf"}', 1800003600, '\x5dc3663c6848c23a415941475718aad1c3cd7754b4f5b306c4455e436c631d29');
INSERT INTO public.workflow_events VALUES ('wf', 36, '{"note": "Zoë''s", "price": 0.1, "revision": 0, "timestamp": 36, "workflow_id": "wf"}', 1800003600, '\x528ee694fe5523376f259f789224d25c9ee447876b9c5752c50dfe721fb04ed1');
INSERT INTO public.workflow_events VALUES ('wf', 24, '{"note": "Zoë''s", "price": 0.1, "revision": 0, "timestamp": 24, "workflow_id": "wf"}', 1800003600, '\x5bd00cd5d2a6a9b2986e38d3ff2f2309c523d4734cadd9d1f264077444c2b956');
INSERT INTO public.workflow_events VALUES ('wf', 7, '{"note": "Zoë''s", "price": 0.1, "revision": 0, "timestamp": 7, "workflow_id": "wf"}', 1800003600, '\xc07cff9f50e791ea34cf3659acee9d336c050e1cd338654cdb47a597206316dd');
INSERT INTO public.workflow_events VALUES ('wf', 12, '{"note": "Zoë''s", "price": 0.1, "revision": 0, "timestamp": 12, "workflow_id": "wf"}', 1800003600, '\xa1abd628334b020e66789df957fcf8d569e74cac62c7355c835db653e7ea51af');
INSERT INTO public.workflow_events VALUES ('wf', 6, '{"note": "Zoë''s", "price": 0.1, "revision": 0, "timestamp": 6, "workflow_id": "wf"}', 1800003600, '\x8e10cd6d68ba635ea1495c2ba04d9746b03242b13804da3dc79780aa91aa34df');
INSERT INTO public.workflow_events VALUES ('wf', 13, '{"note": "Zoë''s", "price": 0.1, "revision": 0, "timestamp": 13, "workflow_id": "wf"}', 1800003600, '\xceea9921d2441c78ce4758bf173e7befe28f70f9d5db615638a5964a3e30bcad');
INSERT INTO public.workflow_events VALUES ('wf', 37, '{"note": "Zoë''s", "price": 0.1, "revision": 0, "timestamp": 37, "workflow_id": "wf"}', 1800003600, '\xaa65dcd35a158b5460d14d1bb543fa1ff17f5c522b29186c3ec6d3256fd126f2');
INSERT INTO public.workflow_events VALUES ('wf', 25, '{"note": "Zoë''s", "price": 0.1, "revision": 0, "timestamp": 25, "workflow_id": "wf"}', 1800003600, '\xea8bbf72f2d8a2579bf83e8c20a66659dc3dd6f903151046764171bfb78af853');
INSERT INTO public.workflow_events VALUES ('wf', 18, '{"note": "Zoë''s", "price": 0.1, "revision": 0, "timestamp": 18, "workflow_id": "wf"}', 1800003600, '\x0f222b141a3476d0a8be4370f0c28defe38903b5e85f7d49d5ddb93ef450d739');
INSERT INTO public.workflow_events VALUES ('wf', 27, '{"note": "Zoë''s", "price": 0.1, "revision": 0, "timestamp": 27, "workflow_id": "wf"}', 1800003600, '\x2362aa6ace13e9ecaef0953d61db405db6c20d388d9b21813d1fd21c8131d135');
INSERT INTO public.workflow_events VALUES ('wf', 35, '{"note": "Zoë''s", "price": 0.1, "revision": 0, "timestamp": 35, "workflow_id": "wf"}', 1800003600, '\x55de497fe51dc1d687ce1c5654d9edc1343e517de787d83754f5ed3c645b5ad2');
INSERT INTO public.workflow_events VALUES ('wf', 4, '{"note": "Zoë''s", "price": 0.1, "revision": 0, "timestamp": 4, "workflow_id": "wf"}', 1800003600, '\xfcbcc3bb673d8508f77e43474000bfe0b7f1263991727a0479844fa57d2105b3');
INSERT INTO public.workflow_events VALUES ('wf', 0, '{"note": "Zoë''s", "price": 0.1, "revision": 0, "timestamp": 0, "workflow_id": "wf"}', 1800003600, '\x679c575a6599593f7e8f9a5c3635e877f19fc68eddf9e3ee06013ed21b569bbb');
INSERT INTO public.workflow_events VALUES ('wf', 15, '{"note": "Zoë''s", "price": 0.1, "revision": 0, "timestamp": 15, "workflow_id": "wf"}', 1800003600, '\x913a9a5dbb618308fe23ce0b0edd020254512de77250ef4b120f8b65eb24b793');
INSERT INTO public.workflow_events VALUES ('wf', 38, '{"note": "Zoë''s", "price": 0.1, "revision": 0, "timestamp": 38, "workflow_id": "wf"}', 1800003600, '\x1d5c3b95b0d0b66b84b757b5bc7d4bfc8e034895f2be0b6f91cfbfbbfbb8e1cf');
INSERT INTO public.workflow_events VALUES ('wf', 23, '{"note": "Zoë''s", "price": 0.1, "revision": 0, "timestamp": 23, "workflow_id": "wf"}', 1800003600, '\xb02580fac74a7acd210ea7e735784c7b66578bbb1f36381c8351d41cac045796');
INSERT INTO public.workflow_events VALUES ('wf', 9, '{"note": "Zoë''s", "price": 0.1, "revision": 0, "timestamp": 9, "workflow_id": "wf"}', 1800003600, '\x981da53a19af232a7fd18fae3e98c8f01697b7d7d0db32967749ec0d3e6d83f7');
INSERT INTO public.workflow_events VALUES ('wf', 31, '{"note": "Zoë''s", "price": 0.1, "revision": 0, "timestamp": 31, "workflow_id": "wf"}', 1800003600, '\x520db344830cd2ca37d0cac0a2264307b62895aa72ad16a5679acefb3f0bc01e');
INSERT INTO public.workflow_events VALUES ('wf', 33, '{"note": "Zoë''s", "price": 0.1, "revision": 0, "timestamp": 33, "workflow_id": "wf"}', 1800003600, '\xc4de9b1e6cd7d737fc0aa23c9070d6a387712010408a835b74dc31e968a1b0b8');
INSERT INTO public.workflow_events VALUES ('wf', 2, '{"note": "Zoë''s", "price": 0.1, "revision": 0, "timestamp": 2, "workflow_id": "wf"}', 1800003600, '\x13ab3f2d85e4535f562d6738f7b8d954dd7b7642990aae29e67ce06e18c354c2');
INSERT INTO public.workflow_events VALUES ('wf', 28, '{"note": "Zoë''s", "price": 0.1, "revision": 0, "timestamp": 28, "workflow_id": "wf"}', 1800003600, '\xe9f01c36da094b1a8948007f109169d9adbb683f08c98ca089252ee25ed5b6b6');
INSERT INTO public.workflow_events VALUES ('wf', 17, '{"note": "Zoë''s", "price": 0.1, "revision": 0, "timestamp": 17, "workflow_id": "wf"}', 1800003600, '\xd0800710f519df4e715559292bf2ef68a828d19e39355d44034cb68f0b19ad8b');
INSERT INTO public.workflow_events VALUES ('wf', 21, '{"note": "Zoë''s", "price": 0.1, "revision": 1, "timestamp": 21, "workflow_id": "wf"}', 1800003600, '\x042d556a4f39eb777dd69f9c7d364f7808ce861fe6283d0d9477f78c803836ad');
INSERT INTO public.workflow_events VALUES ('wf', 1, '{"note": "Zoë''s", "price": 0.1, "revision": 1, "timestamp": 1, "workflow_id": "wf"}', 1800003600, '\x6e00ee568d18fd45697ae21e2610fc0e29c8830c6058d21dd8d9f9a6a25e40d7');
INSERT INTO public.workflow_events VALUES ('wf', 41, '{"note": "Zoë''s", "price": 0.1, "revision": 1, "timestamp": 41, "workflow_id": "wf"}', 1800003600, '\xf28e2bc9c303dce2b052ce6c201e4071bda3bba8c93a073deafba85892ca0e43');
ALTER TABLE ONLY public.dynapoll_mirrors
    ADD CONSTRAINT dynapoll_mirrors_pkey PRIMARY KEY (name);
ALTER TABLE ONLY public.workflow_events
    ADD CONSTRAINT workflow_events_pkey PRIMARY KEY (key_hash);
CREATE INDEX workflow_events_partition_key_idx ON public.workflow_events USING spgist (partition_key);
CREATE INDEX workflow_events_sort_key_idx ON public.workflow_events USING btree (sort_key);
