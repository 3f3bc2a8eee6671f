import os

SECRET_KEY = "test"
INSTALLED_APPS = ["dynapoll.django", "dynapoll.django.checkpoints", "tests.support.django_mirror"]
DEFAULT_AUTO_FIELD = "django.db.models.AutoField"

if port := os.environ.get("MIRROR_POSTGRES_PORT"):
    _database = {"ENGINE": "django.db.backends.postgresql", "HOST": "127.0.0.1", "PORT": port}
    _database |= {"NAME": "postgres", "USER": "postgres"}
    if size := int(os.environ.get("MIRROR_POOL_SIZE", "0")):
        _database["OPTIONS"] = {"pool": {"min_size": 1, "max_size": size, "timeout": 5}}
elif port := os.environ.get("MIRROR_MARIADB_PORT"):
    import pymysql

    # Django asks for mysqlclient, which needs a compiler. This driver can stand in for it.
    pymysql.install_as_MySQLdb()
    # Django's test runner creates the database, and tests use no other.
    _database = {"ENGINE": "django.db.backends.mysql", "HOST": "127.0.0.1", "PORT": port}
    _database |= {"NAME": "mirror", "USER": "root"}
else:
    # In a file, since threads can't wait for each other's locks in memory.
    _path = os.path.abspath("db.sqlite3")
    _database = {"ENGINE": "django.db.backends.sqlite3", "NAME": _path, "TEST": {"NAME": _path}}
DATABASES = {"default": _database}
