"""Replaces the master, under the same pid, with the rollcluster that is now installed.

1. The master starts the new one as a child, on trial (trial.py). It borrows the sockets, opens all
   else that it will need, and gives its verdict.
2. The master stops the singletons (preparation.py). If the new one speaks the same `wire.VERSION`,
   the other workers serve on. If not, they all drain, and the master holds their idle connections.
3. It writes down what it hands over, and executes the new one (succession.py).
4. The new master adopts the workers that are left, and reloads the app.

Up to the exec, a failure leaves the old master serving. After it, fallback.py takes over.

Other versions rely on two things here, which may only grow: the command in fallback.py, and the
format in state.py.
"""
