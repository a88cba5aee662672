// Divides work between the calling thread and a pool of helpers.
//
// The caller runs a kernel's body, and all threads claim the tasks of its loops one by one. So a thread that
// the system has paused holds up only the task that it has in hand. OpenMP would not do: each of its regions
// ends only once every thread has had a core.
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>

#include "internal.h"

// Below this many multiply-adds, waking the helpers costs more than they save.
#define MIN_PARALLEL_COST (1 << 22)
// Beside a busy process, a thread that yields loses its turn. That suits a helper, which nobody then waits
// for. The caller first waits for as long as a task takes.
#define HELPER_SPIN_SECONDS 20e-6
#define CALLER_SPIN_SECONDS 300e-6
// Longer than Python takes between two kernels of a model.
#define AWAKE_SECONDS 1e-3

struct Team {
    atomic_int size;
    // The current loop. Tasks are numbered through all loops, so that a late thread cannot claim a stale one.
    Task *task;
    const void *context;
    int64_t first;
    _Atomic int64_t end;
    _Atomic int64_t num_claimed;
    _Alignas(64) _Atomic int64_t num_done;
};

static Team pool = {.size = 1};
static pthread_mutex_t in_use = PTHREAD_MUTEX_INITIALIZER;  // engines of one process take turns
static atomic_bool has_caller;
static int num_helpers;
// For helpers that sleep.
static pthread_mutex_t sleep_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t called = PTHREAD_COND_INITIALIZER;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

// False if every task has been claimed.
static bool run_one_task(Team *team) {
    int64_t claimed = team->num_claimed;
    while (claimed < team->end) {
        if (atomic_compare_exchange_weak(&team->num_claimed, &claimed, claimed + 1)) {
            team->task(team->context, claimed - team->first);
            team->num_done++;
            return true;
        }
    }
    return false;
}

static void wait_a_moment(bool yields) {
    if (yields) sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
}

static void *help(void *argument) {
    int number = (intptr_t)argument;
    for (;;) {
        pthread_mutex_lock(&sleep_lock);
        while (!has_caller || number >= pool.size) pthread_cond_wait(&called, &sleep_lock);
        pthread_mutex_unlock(&sleep_lock);
        double idle_since = now();
        while (number < pool.size) {
            if (run_one_task(&pool)) {
                while (run_one_task(&pool));
                idle_since = now();
            }
            double idle = now() - idle_since;
            if (idle > AWAKE_SECONDS && !has_caller) break;
            wait_a_moment(idle > HELPER_SPIN_SECONDS);
        }
    }
    return NULL;
}

int mm_set_threads(int count) {
    pthread_mutex_lock(&in_use);
    // Helpers inherit this mask, so that signals go to the program's own threads.
    sigset_t all, usual;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &usual);
    pthread_t thread;
    while (num_helpers + 1 < count &&
           !pthread_create(&thread, NULL, help, (void *)(intptr_t)(num_helpers + 1)))
        num_helpers++;
    pthread_sigmask(SIG_SETMASK, &usual, NULL);
    count = pool.size = min_int(count, num_helpers + 1);
    pthread_mutex_unlock(&in_use);
    return count;
}

int team_size(const Team *team) { return team->size; }

void parallel_for(Team *team, int count, Task *task, const void *context) {
    if (count == 1 || team != &pool) {
        for (int index = 0; index < count; index++) task(context, index);
        return;
    }
    team->task = task;
    team->context = context;
    team->first = team->end;
    team->end += count;  // this publishes the fields above
    while (run_one_task(team));
    for (double since = now(); team->num_done < team->end;)
        wait_a_moment(now() - since > CALLER_SPIN_SECONDS);
}

void run_team(int64_t cost, Body *body, const void *context) {
    if (cost < MIN_PARALLEL_COST || pool.size == 1) {
        body(&(Team){.size = 1}, context);
        return;
    }
    pthread_mutex_lock(&in_use);
    pthread_mutex_lock(&sleep_lock);
    has_caller = true;
    pthread_mutex_unlock(&sleep_lock);
    pthread_cond_broadcast(&called);
    body(&pool, context);
    has_caller = false;
    pthread_mutex_unlock(&in_use);
}

typedef struct {
    int count;
    Task *task;
    const void *context;
} Loop;

static void run_loop(Team *team, const void *context) {
    const Loop *loop = context;
    parallel_for(team, loop->count, loop->task, loop->context);
}

void run_tasks(int64_t cost, int count, Task *task, const void *context) {
    run_team(cost, run_loop, &(Loop){.count = count, .task = task, .context = context});
}
