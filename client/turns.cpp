// Hands the GIL from each answered caller to the next.
//
// To wake a thread on another core takes longer than a small call does, and threads that are woken
// together queue up for the GIL, and must each be woken once more. So callers form a line, and only
// its first few are roused. These spin while a caller has its turn, and find the GIL free after it.
//
// A turn is only a hint of when to ask for the GIL, and ends by itself.
//
// No object with a destructor may live across PyEval_RestoreThread, which ends a daemon thread at
// exit. That is why this module does without pybind11.
#include <Python.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <deque>
#include <mutex>
#include <utility>

namespace {

using Nanoseconds = int64_t;

// About the cost of a wake-up, so that to wait out a turn is never much worse than to sleep.
constexpr Nanoseconds kTurn = 100'000;
// How many are roused ahead of their turn: enough to cover a wake-up with quick turns, or else one
// to take the GIL and one to stand by.
constexpr int kQuickAhead = 4, kSlowAhead = 2;
// A spinner that loses its core for this long shows that there is none to spare. Nobody spins for
// a multiple of that time.
constexpr Nanoseconds kStall = 1'000'000;
constexpr int kCalmPerStall = 10;

Nanoseconds now() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// Lives on its thread's stack, so nobody may touch it once it is roused.
struct Sleeper {
  sem_t roused;
  // Only a thread that came straight back last time is worth spinning behind.
  bool is_quick;
  // How many turns come before its own, if it must not overtake them.
  uint64_t place = 0;
};

thread_local Nanoseconds last_turn_began = 0, own_turn_ends = 0;

// While anybody is asleep in the line, somebody is roused, who will rouse the next.
class Line {
 public:
  // Returns how many have joined before it.
  uint64_t join(Sleeper* sleeper) {
    const std::lock_guard lock(mutex_);
    asleep_.push_back(sleeper);
    return joined_++;
  }

  bool is_calm() const { return now() < calm_until_; }

  // Releases the GIL, and ends this thread's turn.
  PyThreadState* step_aside() {
    PyThreadState* thread = PyEval_SaveThread();
    if (own_turn_ends) turn_ends_.compare_exchange_strong(own_turn_ends, 0);
    own_turn_ends = 0;
    rouse(kQuickAhead);
    return thread;
  }

  // For a sleeper that has been roused. Takes the GIL.
  void take_turn(const Sleeper& sleeper, PyThreadState* thread) {
    rouse(kQuickAhead);
    await_turn(sleeper);
    const Nanoseconds asked = now();
    PyEval_RestoreThread(thread);
    last_turn_began = now();
    ++turns_;
    if (last_turn_began - asked > kStall) return rouse_all();
    // A quick thread leaves the rousing until it has released the GIL, if others can see to it.
    rouse(sleeper.is_quick ? 1 : kSlowAhead);
  }

 private:
  // A thread that computes keeps the GIL for milliseconds whenever it wins it, which it does least
  // often against a crowd.
  void rouse_all() {
    calm_until_ = std::max(calm_until_.load(), now() + kStall);
    const std::lock_guard lock(mutex_);
    for (Sleeper* sleeper : asleep_) sem_post(&sleeper->roused);
    asleep_.clear();
  }

  void rouse(int quick_ahead) {
    while (Sleeper* next = next_to_rouse(quick_ahead)) sem_post(&next->roused);
  }

  Sleeper* next_to_rouse(uint64_t quick_ahead) {
    const std::lock_guard lock(mutex_);
    if (asleep_.empty()) return nullptr;
    Sleeper* next = asleep_.front();
    const uint64_t ahead = joined_ - asleep_.size() - turns_;
    if (ahead >= quick_ahead || (ahead >= kSlowAhead && !next->is_quick)) return nullptr;
    asleep_.pop_front();
    return next;
  }

  void await_turn(const Sleeper& sleeper) {
    const Nanoseconds began = now();
    for (Nanoseconds time = began; time >= calm_until_;) {
      const bool is_due = turns_ >= sleeper.place || time > began + kQuickAhead * kTurn;
      if (Nanoseconds ends = turn_ends_; is_due && ends < time) {
        if (!sleeper.is_quick) return;
        if (turn_ends_.compare_exchange_strong(ends, time + kTurn)) {
          own_turn_ends = time + kTurn;
          return;
        }
      }
      sched_yield();
      const Nanoseconds yielded = now() - time;
      time += yielded;
      if (yielded > kStall) calm_until_ = time + kCalmPerStall * yielded;
    }
  }

  std::mutex mutex_;
  std::deque<Sleeper*> asleep_;
  uint64_t joined_ = 0;
  std::atomic<uint64_t> turns_{0};
  alignas(64) std::atomic<Nanoseconds> turn_ends_{0}, calm_until_{0};
};

// One for the process, as the GIL is. Never freed, since threads may be in it at exit or at a fork.
Line* line = nullptr;

// The GIL guards its fields.
struct Turn {
  PyObject base;
  Sleeper* sleeper;
  bool is_given;
};

PyTypeObject* turn_type = nullptr;

PyObject* wait(PyObject* self, PyObject*) {
  Turn* turn = reinterpret_cast<Turn*>(self);
  if (turn->is_given) Py_RETURN_NONE;
  Sleeper sleeper{{}, now() - last_turn_began < kTurn};
  sem_init(&sleeper.roused, 0, 0);
  turn->sleeper = &sleeper;
  PyThreadState* thread = line->step_aside();
  while (sem_wait(&sleeper.roused) != 0) {
    PyEval_RestoreThread(thread);
    // A signal has come. Once in the line there is no leaving it, and its handler runs afterwards.
    if (!turn->is_given) {
      turn->sleeper = nullptr;
      if (PyErr_CheckSignals() != 0) return nullptr;
      if (turn->is_given) Py_RETURN_NONE;
      turn->sleeper = &sleeper;
    }
    thread = PyEval_SaveThread();
  }
  line->take_turn(sleeper, thread);
  Py_RETURN_NONE;
}

PyObject* give(PyObject*, PyObject* arguments) {
  PyObject* turns = nullptr;
  int may_spin = 0;
  if (!PyArg_ParseTuple(arguments, "O!p", &PyList_Type, &turns, &may_spin)) return nullptr;
  for (Py_ssize_t n = 0; n < PyList_GET_SIZE(turns); ++n) {
    if (!Py_IS_TYPE(PyList_GET_ITEM(turns, n), turn_type)) {
      return PyErr_Format(PyExc_TypeError, "expected a list of turns");
    }
  }
  const bool spins = may_spin && !line->is_calm();
  bool has_company = false;
  for (Py_ssize_t n = 0; n < PyList_GET_SIZE(turns); ++n) {
    Turn* turn = reinterpret_cast<Turn*>(PyList_GET_ITEM(turns, n));
    turn->is_given = true;
    if (Sleeper* sleeper = std::exchange(turn->sleeper, nullptr)) {
      sleeper->is_quick &= spins;
      line->join(sleeper);
      has_company = true;
    }
  }
  if (!has_company) Py_RETURN_NONE;
  Sleeper giver{{}, spins};
  sem_init(&giver.roused, 0, 0);
  const uint64_t place = line->join(&giver);
  if (spins) giver.place = place;
  PyThreadState* thread = line->step_aside();
  while (sem_wait(&giver.roused) != 0) {
  }
  line->take_turn(giver, thread);
  Py_RETURN_NONE;
}

PyMethodDef turn_methods[] = {{"wait", wait, METH_NOARGS, nullptr}, {}};
PyType_Slot turn_slots[] = {{Py_tp_methods, turn_methods}, {}};
PyType_Spec turn_spec = {"hotrow.client._turns.Turn", sizeof(Turn), 0, Py_TPFLAGS_DEFAULT,
                         turn_slots};
PyMethodDef functions[] = {{"give", give, METH_VARARGS, nullptr}, {}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_turns", {}, -1, functions, {}, {}, {}, {}};

}  // namespace

PyMODINIT_FUNC PyInit__turns() {
  line = new Line;
  pthread_atfork(nullptr, nullptr, [] { line = new Line; });
  turn_type = reinterpret_cast<PyTypeObject*>(PyType_FromSpec(&turn_spec));
  PyObject* module = turn_type ? PyModule_Create(&definition) : nullptr;
  if (module && PyModule_AddType(module, turn_type) != 0) Py_CLEAR(module);
  return module;
}
