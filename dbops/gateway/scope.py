from dbops.executor.scope import Scope as Scope
