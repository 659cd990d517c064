defaults: [/attack/pgd@_here_]
