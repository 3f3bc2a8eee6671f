BEGIN TRANSACTION;
CREATE TABLE dynapoll_mirrors (
    name TEXT PRIMARY KEY,
    version INTEGER NOT NULL,
    copy_of TEXT NOT NULL,
    writer TEXT NOT NULL,
    checkpoint TEXT,
    is_backfilling BOOLEAN NOT NULL,
    complete_through DOUBLE PRECISION
);
INSERT INTO "dynapoll_mirrors" VALUES('workflow_events',1,'arn:aws:dynamodb:us-east-1:123456789012:table/workflow-events, keyed by workflow_id (S) and timestamp (N)','6aa73ce881dcf7c7','{"format":"dynapoll-checkpoint","version":3,"of":{"stream of":"workflow-events"},"state":{"stream":"arn:aws:dynamodb:us-east-1:123456789012:table/workflow-events/stream/2027-01-15T08:00:00.000","since":1800003594,"listed_at":1800003601.0,"handled_through":null,"shards":{"shardId-000999999999999999999947-0a1b2c3d":{"parent":null,"through":1800003595,"after":"1000000000000000000234","flags":["begun"]},"shardId-000999999999999999999954-0a1b2c3d":{"parent":null,"through":1800003595,"after":"1000000000000000000227","flags":["begun"]}},"backfill":{"after":[{"S":"wf"},{"N":"12"}],"early":[]},"generation":1800003600,"owes_on_backfilled":true,"ahead":{}}}',1,1.79856601407579088213e+09);
CREATE TABLE "workflow_events" (partition_key TEXT NOT NULL, sort_key , item TEXT NOT NULL, generation INTEGER NOT NULL, PRIMARY KEY (partition_key, sort_key), CONSTRAINT made_by_dynapoll_mirror CHECK (generation >= 0));
INSERT INTO "workflow_events" VALUES('wf',3,'{"note":"Zoë''s","price":0.1,"revision":0,"timestamp":3,"workflow_id":"wf"}',1800003600);
INSERT INTO "workflow_events" VALUES('wf',16,'{"note":"Zoë''s","price":0.1,"revision":0,"timestamp":16,"workflow_id":"wf"}',1800003600);
INSERT INTO "workflow_events" VALUES('wf',29,'{"note":"Zoë''s","price":0.1,"revision":0,"timestamp":29,"workflow_id":"wf"}',1800003600);
INSERT INTO "workflow_events" VALUES('wf',32,'{"note":"Zoë''s","price":0.1,"revision":0,"timestamp":32,"workflow_id":"wf"}',1800003600);
INSERT INTO "workflow_events" VALUES('wf',20,'{"note":"Zoë''s","price":0.1,"revision":0,"timestamp":20,"workflow_id":"wf"}',1800003600);
INSERT INTO "workflow_events" VALUES('wf',22,'{"note":"Zoë''s","price":0.1,"revision":0,"timestamp":22,"workflow_id":"wf"}',1800003600);
INSERT INTO "workflow_events" VALUES('wf',8,'{"note":"Zoë''s","price":0.1,"revision":0,"timestamp":8,"workflow_id":"wf"}',1800003600);
INSERT INTO "workflow_events" VALUES('wf',30,'{"note":"Zoë''s","price":0.1,"revision":0,"timestamp":30,"workflow_id":"wf"}',1800003600);
INSERT INTO "workflow_events" VALUES('wf',1,'{"note":"Zoë''s","price":0.1,"revision":0,"timestamp":1,"workflow_id":"wf"}',1800003600);
INSERT INTO "workflow_events" VALUES('wf',14,'{"note":"Zoë''s","price":0.1,"revision":0,"timestamp":14,"workflow_id":"wf"}',1800003600);
INSERT INTO "workflow_events" VALUES('wf',39,'{"note":"Zoë''s","price":0.1,"revision":0,"timestamp":39,"workflow_id":"wf"}',1800003600);
INSERT INTO "workflow_events" VALUES('wf',5,'{"note":"Zoë''s","price":0.1,"revision":0,"timestamp":5,"workflow_id":"wf"}',1800003600);
INSERT INTO "workflow_events" VALUES('wf',10,'{"note":"Zoë''s","price":0.1,"revision":0,"timestamp":10,"workflow_id":"wf"}',1800003600);
INSERT INTO "workflow_events" VALUES('wf',26,'{"note":"Zoë''s","price":0.1,"revision":0,"timestamp":26,"workflow_id":"wf"}',1800003600);
INSERT INTO "workflow_events" VALUES('wf',19,'{"note":"Zoë''s","price":0.1,"revision":0,"timestamp":19,"workflow_id":"wf"}',1800003600);
INSERT INTO "workflow_events" VALUES('wf',34,'{"note":"Zoë''s","price":0.1,"revision":0,"timestamp":34,"workflow_id":"wf"}',1800003600);
INSERT INTO "workflow_events" VALUES('wf',36,'{"note":"Zoë''s","price":0.1,"revision":0,"timestamp":36,"workflow_id":"wf"}',1800003600);
INSERT INTO "workflow_events" VALUES('wf',24,'{"note":"Zoë''s","price":0.1,"revision":0,"timestamp":24,"workflow_id":"wf"}',1800003600);
INSERT INTO "workflow_events" VALUES('wf',7,'{"note":"Zoë''s","price":0.1,"revision":0,"timestamp":7,"workflow_id":"wf"}',1800003600);
INSERT INTO "workflow_events" VALUES('wf',12,'{"note":"Zoë''s","price":0.1,"revision":0,"timestamp":12,"workflow_id":"wf"}',1800003600);
COMMIT;
